"""Downloads from Hugging Face, into its client's own cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CachedRevisionInfo, HfApi, constants, errors, scan_cache_dir
from tqdm import tqdm

from apollia_core.errors import ModelLoadError

_LISTING_TIMEOUT = 20
_SETTINGS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)


class _HiddenBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


class Snapshot:
    """One commit of a repository: the newest, or the one on disk when the hub cannot be reached."""

    def __init__(self, repository: str, revision: str | None = None, *, progress: bool) -> None:
        self._repository = repository
        self._progress = progress
        self._api = HfApi()
        self.sizes: dict[str, int | None]
        try:
            with self._explained():
                info = self._api.model_info(
                    repository, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT
                )
        except ModelLoadError as error:
            if (copy := _newest_copy(repository, revision)) is None:
                raise
            self.description = f"{error}; the copy on disk"
            self._commit: str | None = copy.commit_hash
            self.sizes = {
                file.file_path.relative_to(copy.snapshot_path).as_posix(): file.size_on_disk
                for file in copy.files
            }
        else:
            self.description = repository
            self._commit = info.sha
            self.sizes = {file.rfilename: file.size for file in info.siblings or ()}

    def checkpoint_files(self) -> list[str]:
        """What conversion reads. Repositories often hold the same weights again in other formats."""
        return [
            name
            for name in self.sizes
            if name in _SETTINGS
            or name.endswith("Pooling/config.json")
            or (name.startswith("additional_chat_templates/") and name.endswith(".jinja"))
            or (name.startswith("model") and name.endswith(".safetensors") and "/" not in name)
        ]

    def download(self, names: list[str]) -> Path:
        """Fetch these files, and return the folder that their names are relative to."""
        bar = tqdm if self._progress else _HiddenBar
        for name in names:
            with self._explained():
                path = self._api.hf_hub_download(
                    self._repository, name, revision=self._commit, tqdm_class=bar
                )
        return Path(str(path)).parents[name.count("/")]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelLoadError(
                f"{self._repository} is gated: accept its terms on Hugging Face, and set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelLoadError(f"{self._repository} has no such branch, tag or commit") from error
        except Exception as error:  # The client lets its HTTP library's and its storage's errors through.
            # To someone who is not signed in, the hub denies an unknown name as it does a private one.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, errors.RepositoryNotFoundError) or status == 401:
                raise ModelLoadError(
                    f"{self._repository} is neither a local path nor a repository on Hugging Face: "
                    "check its spelling. A private one needs a valid HF_TOKEN"
                ) from error
            raise ModelLoadError(f"cannot download {self._repository}: {error}") from error


def _newest_copy(repository: str, revision: str | None) -> CachedRevisionInfo | None:
    try:
        cached = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except errors.CacheNotFound:
        return None
    copies = (copy for repo in cached if repo.cache_id == f"model/{repository}" for copy in repo.revisions)
    copies = (c for c in copies if not revision or revision in c.refs or c.commit_hash.startswith(revision))
    return max(copies, key=lambda copy: copy.last_modified, default=None)
