"""Decides what each forward pass holds, and applies its results. Runs on the engine's thread alone.

A job is queued, running or parked. Only a running job has a sequence. Any job can leave the cache and
come back, since its tokens say everything: that is both pre-emption and back-pressure.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np

from apollia_core.engine.cache.interface import KvCache, Sequence
from apollia_core.engine.drafting import LARGE_PASS, Drafter, PassCost
from apollia_core.engine.job import Job
from apollia_core.engine.matching import common_length
from apollia_core.errors import ApolliaError, BackendError
from apollia_core.libllama.context import Context
from apollia_core.prompting.pictures import Picture
from apollia_core.types import Stats

WORTH_WAITING_FOR = 8  # shared tokens that another job is about to evaluate
GROWTH_ALLOWANCE = 32  # cells kept free per running job, so that admission does not cause pre-emption
STALL_SECONDS = 0.3  # of prefill per pass, while other jobs are streaming
HURRIED_TOKENS = 16  # A job that has passed a long prompt gets this many at a quicker pace,
HURRIED_STALL_SECONDS = 0.03  # with only this much prefill per pass.
ELDEST_ROWS = 16
MOST_PASSINGS = 64  # of a queued job, by later ones
LOOK_AHEAD = 64  # queued jobs considered per pass


@dataclass(eq=False, slots=True)
class Share:
    """One job's rows in a pass."""

    job: Job
    count: int
    samples: bool
    draft: list[int] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return self.count + len(self.draft)


class Scheduler:
    def __init__(
        self,
        context: Context,
        cache: KvCache,
        drafter: Drafter,
        stats: Stats,
        on_drained: Callable[[Job], None],
        encode: Callable[[Job, Picture], None],
    ) -> None:
        self._context = context
        self._cache = cache
        self._drafter = drafter
        self._stats = stats
        self._on_drained = on_drained
        self._encode = encode  # It resumes the job afterwards, or removes it.
        self._max_running = context.sequences // 2
        self._cost = PassCost()
        self._queued: OrderedDict[Job, None] = OrderedDict()
        self._running: dict[Job, Sequence] = {}  # oldest first
        self._parked: set[Job] = set()
        self._refusal: Callable[[], ApolliaError] | None = None
        stats.prefix_reuse, stats.max_running = cache.sharing, self._max_running
        if drafter.echoes:
            stats.drafting = "lone requests" if drafter.lone_only else "on"

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._queued)

    def add(self, job: Job) -> None:
        if self._refusal:
            return job.end(self._refusal())
        self._queued[job] = None
        self._count()
        try:
            job.force()  # What the grammar opens with is evaluated with the prompt.
        except BaseException as error:
            self.remove(job, as_ours(error))
        else:
            self._count_reply(job, 0, 0)
            if job.stop_reason:
                self._deliver(job)

    def resume(self, job: Job) -> None:
        if job in self._parked:
            self._parked.remove(job)
            self._queue_first(job)

    def remove(self, job: Job, error: BaseException | None = None) -> None:
        """End a job, wherever it is. What it has evaluated stays cached."""
        self._queued.pop(job, None)
        self._parked.discard(job)
        self._suspend(job)
        self._count()
        job.end(error)

    def fail(self, error: Callable[[], ApolliaError], *, waiting_too: bool) -> None:
        """End the running jobs and empty the cache, whose state is in doubt."""
        failed = [*self._running, *self._queued, *self._parked] if waiting_too else [*self._running]
        self._cache.clear()
        self._running.clear()
        self._count()
        for job in failed:
            self.remove(job, error())

    def refuse_all(self, error: Callable[[], ApolliaError]) -> None:
        """End every job, now and later, without touching the cache."""
        self._refusal, jobs = error, [*self._running, *self._queued, *self._parked]
        for holder in (self._running, self._queued, self._parked):
            holder.clear()
        self._count()
        for job in jobs:
            job.end(error())

    def step(self) -> None:
        self._admit()
        if any(sequence.length < job.prompt_length for job, sequence in self._running.items()):
            for job in islice(self._queued, LOOK_AHEAD):  # A shared start is asked for before it has gone by.
                self._promised(job)
        shares = self._plan()
        while not self._cache.make_room(sum(share.rows for share in shares)):
            if any(share.draft for share in shares):
                for share in shares:
                    share.draft = []
                continue
            youngest = next(reversed(self._running))
            self._suspend(youngest)
            self._queue_first(youngest)
            self._stats.preemptions += 1
            shares = [share for share in shares if share.job is not youngest]
        self._count()
        images = [s for s in shares if s.job.tokens[self._running[s.job].length] < 0]
        for batch in filter(None, [images, [s for s in shares if s not in images] if images else shares]):
            self._evaluate(batch, are_images=batch is images)
            self._count()

    def _admit(self) -> None:
        """In order of arrival, except that a job passes those that have over twice as much to read."""
        newest = islice(reversed(self._queued), max(0, min(LOOK_AHEAD // 4, len(self._queued) - LOOK_AHEAD)))
        passed: list[Job] = []
        least_passed = math.inf
        for job in [*islice(self._queued, LOOK_AHEAD), *reversed(list(newest))]:
            if len(self._running) >= self._max_running:
                return
            reusable = job.tokens[:-1]  # The last token is evaluated in any case, for its logits.
            cached = self._cache.match(reusable)
            if job.unencoded(cached):
                if self._cache.restore(reusable, may_wait=not self._running):
                    self._await_image(job, self._cache.match(reusable))
                continue
            size, pending = len(job.tokens) - cached, list(map(self._pending, self._running))
            if 2 * size > least_passed or self._promised(job) >= cached + WORTH_WAITING_FOR:
                continue
            # A job admitted before the batch has room for it would miss what is cached in the meantime.
            is_early = sum(other for other in pending if other <= 2 * size) >= self._context.batch_size
            needed = size + sum(pending) + GROWTH_ALLOWANCE * len(self._running)
            if is_early or (self._running and self._cache.available(reusable) < needed):
                if job.times_passed >= MOST_PASSINGS:
                    return
                passed.append(job)
                least_passed = size
                continue
            if not self._cache.restore(reusable, may_wait=not self._running):
                continue
            for other in passed:
                other.times_passed += 1
            job.is_hurried = any(other > 2 * max(size, self._context.batch_size) for other in pending)
            del self._queued[job]
            sequence = self._running[job] = self._cache.acquire(reusable)
            self._cache.plan(sequence, job.prompt_length, job.anchors)
            # Taking a sequence can evict what it would have reused.
            if not self._await_image(job, sequence.length) and job.cached_tokens is None:
                job.cached_tokens = min(sequence.length, job.prompt_length)
                self._stats.cached_tokens += job.cached_tokens

    def _await_image(self, job: Job, cached: int) -> bool:
        if picture := job.unencoded(cached):
            self._park(job)
            self._encode(job, picture)
        return picture is not None

    def _park(self, job: Job) -> None:
        self._suspend(job)
        self._queued.pop(job, None)
        self._parked.add(job)

    def _pending(self, job: Job) -> int:
        return len(job.tokens) - self._running[job].length

    def _promised(self, job: Job) -> int:
        """How many of the job's first tokens the prompts now being read will offer."""
        promises = (
            self._cache.promise(sequence, min(common_length(other.tokens, job.tokens), other.prompt_length))
            for other, sequence in self._running.items()
            if self._cache.sharing and sequence.length < other.prompt_length
        )
        return max(promises, default=0)

    def _plan(self) -> list[Share]:
        """Streams and their drafts come first, then prompts, the shortest first."""
        room = self._context.batch_size
        shares: list[Share] = []

        def take(jobs: list[Job], rows: int) -> int:
            left = rows
            for job in jobs:
                sequence = self._running[job]
                pending = len(job.tokens) - sequence.length
                most = min(sequence.stops[0] - sequence.length if sequence.stops else pending, left)
                if count := job.run_length(sequence.length, most):
                    shares.append(Share(job, count, samples=count == pending))
                    left -= count
            return rows - left

        streams, prompts = list[Job](), list[Job]()
        for job, sequence in self._running.items():
            is_stream = sequence.length >= max(job.prompt_length, len(job.tokens) - LARGE_PASS)
            (streams if is_stream else prompts).append(job)
        room -= take(streams, room)
        is_lone = len(self._running) == len(shares) == 1 and shares[0].count == 1
        if not self._drafter.lone_only or (is_lone and shares[0].job.reply_length > 0):
            room -= self._add_drafts(shares, 0, room // 2 if prompts else room)
        drafted = len(shares)
        rows, eldest = room, prompts[:1]
        prompts.sort(key=self._pending)
        if streams and self._cost.per_row:
            rows = min(room, max(LARGE_PASS, int(STALL_SECONDS / self._cost.per_row)))
        if any(job.is_hurried and job.reply_length < HURRIED_TOKENS for job in self._running):
            short = sum(size for size in map(self._pending, prompts) if size <= self._context.batch_size)
            rows = min(rows, short + max(ELDEST_ROWS, int(HURRIED_STALL_SECONDS / (self._cost.per_row or 1))))
        # Shorter prompts may keep coming, so the eldest is sure of some rows.
        kept = min(ELDEST_ROWS, rows) if eldest != prompts[:1] else 0
        others = [job for job in prompts if job not in eldest]
        before = sum(self._pending(job) < self._pending(eldest[0]) for job in others)
        used = take(others[:before], rows - kept)
        room -= used + take(eldest + others[before:], rows - used)
        if not self._drafter.lone_only:
            self._add_drafts(shares, drafted, room)
        shares.sort(key=lambda share: self._running[share.job].id)  # llama.cpp batches some models only so.
        return shares

    def _add_drafts(self, shares: list[Share], first: int, room: int) -> int:
        """Draft for the shares from `first` on, and return the rows that this takes."""
        outputs = len(self._running) + sum(len(share.draft) for share in shares)
        left = room = min(room, self._context.max_outputs - outputs)
        least_chance = self._cost.break_even(len(shares) or 1, 2 if self._drafter.lone_only else 1)
        for share in filter(lambda share: share.samples, shares[first:]):
            job = share.job
            limit = min(left, job.length_limit - len(job.tokens) - 1)
            if job.due:
                share.draft = list(islice(job.due, limit))
            else:
                likely = job.constraint.likely if job.constraint and job.forces_tokens else None
                draft = self._drafter.draft(job.tokens, job.guesses, least_chance, limit, likely)
                share.draft = (
                    draft[: job.constraint.open_prefix(draft)] if draft and job.constraint else draft
                )
            left -= len(share.draft)
        return room - left

    def _evaluate(self, shares: list[Share], *, are_images: bool) -> None:
        batch, stats, rows = self._context.batch, self._stats, []
        batch.clear()
        for share in shares:
            sequence = self._running[share.job]
            tokens = share.job.tokens[sequence.length : sequence.length + share.count]
            tokens.extend(share.draft)
            rows += share.job.embeddings(sequence.length, share.count) if are_images else []
            if share.draft:
                self._cache.back_up(sequence)
            batch.add(tokens, sequence.length, sequence.id, outputs=share.samples + len(share.draft))
        self._cost.record(len(batch), self._context.decode(np.concatenate(rows) if are_images else None))
        stats.forward_passes += 1
        stats.evaluated_tokens += len(batch)

        row = 0
        for share in shares:
            job, sequence = share.job, self._running[share.job]
            prefilled = min(share.count, job.prompt_length - sequence.length)
            self._cache.grow(sequence, share.rows)
            try:
                if share.samples:
                    self._sample(share, sequence, row + share.count - 1)
            except BaseException as error:
                self._cache.release(self._running.pop(job))
                self.remove(job, as_ours(error))
            else:
                if prefilled > 0:
                    stats.prefilled_tokens += prefilled
                    self._cache.publish(sequence, job.tokens)
                else:
                    self._cache.trail(sequence, job.tokens)
                if share.samples:
                    self._deliver(job)
            row += share.rows

    def _sample(self, share: Share, sequence: Sequence, row: int) -> None:
        """Sample on for as long as the reply turns out as drafted, and drop the rest of the draft."""
        job, draft = share.job, share.draft
        start, generated, forced = len(job.tokens), job.reply_length, job.forced_tokens
        accepted = 0
        while start + accepted == len(job.tokens) and not (job.stop_reason or job.needs_rewrite):
            job.sample(self._context.batch.logits(row + accepted))
            while accepted < min(len(draft), len(job.tokens) - start):
                if job.tokens[start + accepted] != draft[accepted]:
                    break
                accepted += 1
        self._cache.rewind(sequence, start + accepted)
        self._count_reply(job, generated, forced)
        self._stats.drafted_tokens += len(draft)
        self._stats.accepted_draft_tokens += accepted

    def _deliver(self, job: Job) -> None:
        if job.needs_rewrite:
            self._suspend(job)
            self._queue_first(job)
            generated, forced = job.reply_length, job.forced_tokens
            job.rewrite()
            self._count_reply(job, min(generated, job.reply_length), forced)
        job.flush()
        if job.stop_reason:
            self._drafter.remember(job.tokens[max(0, job.prompt_length - 2) :])
            if job in self._running:
                self._cache.store(self._running[job], job.tokens)
            self.remove(job)
        elif job.stream.notify_when_drained(partial(self._on_drained, job)):
            self._park(job)

    def _suspend(self, job: Job) -> None:
        if sequence := self._running.pop(job, None):
            self._cache.retire(sequence, job.tokens)

    def _queue_first(self, job: Job) -> None:
        self._queued[job] = None
        self._queued.move_to_end(job, last=False)

    def _count_reply(self, job: Job, generated_before: int, forced_before: int) -> None:
        self._stats.generated_tokens += job.reply_length - generated_before
        self._stats.forced_tokens += job.forced_tokens - forced_before

    def _count(self) -> None:
        self._stats.queued_requests = len(self._queued)
        self._stats.active_requests = len(self._queued) + len(self._running) + len(self._parked)
        self._stats.cache_tokens_used = self._cache.used
        self._stats.checkpoints, self._stats.restored_tokens = self._cache.checkpoints, self._cache.restored


def as_ours(error: BaseException) -> ApolliaError:
    return error if isinstance(error, ApolliaError) else BackendError(f"inference failed: {error!r}")
