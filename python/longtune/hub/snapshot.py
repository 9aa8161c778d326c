"""One commit of a repository on the Hugging Face hub, whose files are fetched by name."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants, errors

from longtune.errors import InputError, MachineError, one_line


class Snapshot:
    """A repository with at least one of `configs`. The first one found pins the commit.

    While the hub cannot be reached, files come from the cache.
    """

    def __init__(self, name: str, revision: str, subfolder: str, configs: Sequence[str]) -> None:
        self.name = name
        self.revision = revision or constants.DEFAULT_REVISION
        self.subfolder = subfolder
        self._is_pinned = False
        with self._explaining_errors():
            cached = [file for file in configs if isinstance(self._cached(file), str)]
            self.is_online = not cached or self._can_be_reached(cached[0])
        first = self.fetch_first(configs)
        self.folder = first.parent
        self.revision = first.parents[len(PurePosixPath(subfolder).parts)].name
        self._is_pinned = True

    def fetch(self, file: str) -> Path | None:
        """The file's path in the cache. None if the repository has no such file."""
        cached = self._cached(file)
        if not self.is_online or (self._is_pinned and cached is not None):
            return Path(cached) if isinstance(cached, str) else None
        return self._download(file)

    def fetch_first(self, files: Sequence[str]) -> Path:
        """The first of the files that exists. One must, so even a hub that seemed down is asked."""
        for get in [self.fetch] if self.is_online else [self.fetch, self._download]:
            for file in files:
                if found := get(file):
                    return found
        wanted = " or ".join(map(self._path_of, files))
        raise InputError(
            f"{self.name!r} is no folder, and the hub has no {wanted} under that name. "
            "Check the name, --model_revision and --subfolder."
        )

    def has(self, file: str) -> bool:
        """Whether the file exists, without downloading it."""
        cached = self._cached(file)
        if not self.is_online or cached is not None:
            return isinstance(cached, str)
        with self._explaining_errors(file):
            return self._hub_has(file, retries=True)

    def is_unknown(self, file: str) -> bool:
        """Whether neither the hub nor the cache can say if the file exists."""
        return not self.is_online and self._cached(file) is None

    def files_in(self, folder: str) -> list[str]:
        """The folder's files. Empty on a hub that does not list folders, as for Transformers."""
        if not self.is_online:
            return []
        with self._explaining_errors(folder), contextlib.suppress(errors.HfHubHTTPError):
            entries = huggingface_hub.HfApi().list_repo_tree(
                self.name, self._path_of(folder), revision=self.revision
            )
            return [f"{folder}/{PurePosixPath(entry.path).name}" for entry in entries]
        return []

    def _path_of(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder, file))

    def _cached(self, file: str) -> object:
        """The file's path, the cache's marker that it does not exist, or None if unknown."""
        return huggingface_hub.try_to_load_from_cache(
            self.name, self._path_of(file), revision=self.revision
        )

    def _download(self, file: str) -> Path | None:
        path = self._path_of(file)
        with self._explaining_errors(file):
            try:
                return Path(
                    huggingface_hub.hf_hub_download(self.name, path, revision=self.revision)
                )
            except errors.EntryNotFoundError as error:
                if _means_no_such_file(error):
                    return None
                raise

    def _hub_has(self, file: str, *, retries: bool) -> bool:
        url = huggingface_hub.hf_hub_url(self.name, self._path_of(file), revision=self.revision)
        try:
            huggingface_hub.get_hf_file_metadata(
                url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=retries
            )
        except errors.HfHubHTTPError as error:
            if _means_no_such_file(error):
                return False
            raise
        return True

    def _can_be_reached(self, file: str) -> bool:
        """Probes the hub once. Offline, the client would retry each file for half a minute."""
        for retries in (False, True):
            try:
                self._hub_has(file, retries=retries)
            except errors.RevisionNotFoundError:
                raise
            except errors.HfHubHTTPError:
                continue  # It answers, and may only be busy.
            except Exception:  # The client raises its HTTP library's errors too.
                return False
            return True
        return False

    @contextlib.contextmanager
    def _explaining_errors(self, file: str = "") -> Iterator[None]:
        name = self.name
        try:
            yield
        except errors.GatedRepoError:
            raise InputError(
                f"{name} is gated. Accept its licence on its page at the hub, and log in with "
                "`hf auth login` or set HF_TOKEN."
            ) from None
        except errors.HFValidationError:
            raise InputError(f"There is no folder {name!r} (seen from {Path.cwd()}).") from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise MachineError(f"No room to download {name}. Set HF_HOME elsewhere.") from error
            here = f"has no {file} in the cache" if self._is_pinned else "is no folder"
            raise InputError(
                f"{name!r} {here}, and the hub did not give it: {one_line(_cause_of(error))}"
            ) from error


def _cause_of(error: Exception) -> BaseException:
    """The client reports every failed request as a file that is not in the cache."""
    is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
    return (error.__cause__ or error) if is_wrapped else error


def _means_no_such_file(error: Exception) -> bool:
    """A mirror may answer with a bare 403 or 404, which the client takes for a lost connection."""
    cause = _cause_of(error)
    if not isinstance(cause, errors.HfHubHTTPError):
        return False
    is_bare = not any(map(cause.response.headers.get, ("X-Error-Code", "X-Error-Message")))
    return isinstance(cause, errors.EntryNotFoundError) or (
        is_bare and cause.response.status_code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
    )
