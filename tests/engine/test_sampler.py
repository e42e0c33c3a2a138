import numpy as np
import pytest

from apollia_core.engine.sampler import Sampler, Workspace
from apollia_core.errors import BackendError
from apollia_core.types import Sampling

SIZE = 1003  # Not a whole number of vectors or blocks.


def odds_by_sorting(logits, sampling):
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()).astype(float) / sampling.temperature)
    weights[sampling.top_k or SIZE :] = 0
    weights[np.cumsum(weights) - weights >= (sampling.top_p or 1) * weights.sum()] = 0
    weights[weights < (sampling.min_p or 0)] = 0
    return (weights / weights.sum())[np.argsort(order)]


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_k": 30, "top_p": 0.8, "min_p": 0.02},
        {"top_k": 10**6},
    ],
)
def test_draws_follow_the_distribution_that_sorting_gives(settings, portable):
    logits = (np.random.default_rng(1).normal(size=SIZE) * 2).astype(np.float32)
    logits[-1] = logits.max() - 0.5
    sampling, draws = Sampling(temperature=0.8, seed=3, **settings), 20_000
    sampler = Sampler(Workspace(SIZE, portable=portable), sampling)
    counts = np.bincount([sampler.draw(logits.ctypes.data) for _ in range(draws)], minlength=SIZE)
    expected = odds_by_sorting(logits, sampling) * draws
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("top_k", [2, 40, 100])
@pytest.mark.parametrize("layout", ["scattered", "rising", "falling", "tied", "few allowed"])
def test_top_k_keeps_the_best_of_a_large_vocabulary_wherever_they_lie(layout, top_k, portable):
    size, rng = 10_007, np.random.default_rng(2)
    logits = rng.normal(size=size).astype(np.float32)
    if layout in ("rising", "falling"):
        logits = np.sort(logits)[:: 1 if layout == "rising" else -1].copy()
    elif layout == "tied":
        logits = (logits * 4).round()
    elif layout == "few allowed":
        logits[rng.permutation(size)[30:]] = -np.inf
    best = np.flatnonzero((logits >= np.sort(logits)[-top_k]) & np.isfinite(logits))
    logits[rng.choice(np.setdiff1d(np.arange(size), best), 200)] = np.nan
    sampler = Sampler(Workspace(size, portable=portable), Sampling(temperature=1e3, top_k=top_k, seed=0))
    assert {sampler.draw(logits.ctypes.data) for _ in range(15 * len(best))} == set(best)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_mask_bans_exactly_its_clear_bits(share):
    logits, allowed = np.ones(SIZE + 5, np.float32), np.random.default_rng(0).random(SIZE) < share
    mask = np.packbits(allowed, bitorder="little").tobytes()
    Sampler(Workspace(SIZE), Sampling(0)).draw(logits.ctypes.data, mask)
    assert np.isfinite(logits).tolist() == [*allowed, *[True] * 5]


def test_a_seed_repeats_and_another_differs():
    logits, workspace = np.zeros(SIZE, np.float32), Workspace(SIZE)

    def draws(seed):
        sampler = Sampler(workspace, Sampling(seed=seed))
        return [sampler.draw(logits.ctypes.data) for _ in range(10)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_and_nan_exclude_tokens(temperature):
    logits = np.arange(SIZE, dtype=np.float32) * 30
    logits[900] = np.nan
    sampler = Sampler(Workspace(SIZE), Sampling(temperature))
    mask = np.packbits(np.isin(np.arange(SIZE), [4, 77, 900]), bitorder="little").tobytes()
    assert sampler.draw(logits.ctypes.data, mask) == 77
    with pytest.raises(BackendError, match="no allowed token"):
        sampler.draw(logits.ctypes.data, bytes(len(mask)))


def test_penalties_change_only_the_tokens_already_drawn():
    logits = np.array([4, -4, 4], np.float32)
    sampler = Sampler(Workspace(3), Sampling(repeat_penalty=2, presence_penalty=0.5, frequency_penalty=0.25))
    for token in (0, 0, 1):
        sampler.record(token)
    sampler.penalise(logits.ctypes.data)
    assert logits.tolist() == [1, -8.75, 4]


def test_a_banned_token_is_not_drawn():
    logits, sampler = np.array([1, 3, 2], np.float32), Sampler(Workspace(3), Sampling(0))
    sampler.ban(logits.ctypes.data, 1)
    assert sampler.draw(logits.ctypes.data) == 2
