"""One commit of a repository on the Hugging Face hub, whose files are fetched by name."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants, errors

from longtune.errors import InputError, LongtuneError, MachineError, one_line


class Snapshot:
    """It has at least one of `configs`. The first that is found pins the revision to its commit.

    While the hub cannot be reached, the cache answers in its place.
    """

    def __init__(self, name: str, revision: str, subfolder: str, configs: Sequence[str]) -> None:
        self.name = name
        self.revision = revision or constants.DEFAULT_REVISION
        self.subfolder = subfolder
        self._is_pinned = False
        with self._explaining_errors():
            self._outage = self._find_outage(configs)
        first = self.fetch_first(configs)
        self.folder = first.parent
        self.revision = first.parents[len(PurePosixPath(subfolder).parts)].name
        self._is_pinned = True

    @property
    def is_online(self) -> bool:
        return self._outage is None

    def fetch(self, file: str) -> Path | None:
        """None if the repository has no such file."""
        with self._explaining_errors():
            cached = self._cached(file)  # The cache also remembers which files do not exist.
            if not self.is_online or (self._is_pinned and cached is not None):
                return Path(cached) if isinstance(cached, str) else None
            try:
                return Path(
                    huggingface_hub.hf_hub_download(
                        self.name, self._path_of(file), revision=self.revision
                    )
                )
            except errors.EntryNotFoundError as error:
                if _means_no_such_file(error):
                    return None
                raise

    def fetch_first(self, files: Sequence[str]) -> Path:
        """The first of them that exists. One must."""
        for file in files:
            if found := self.fetch(file):
                return found
        wanted = " or ".join(map(self._path_of, files))
        if self._outage is not None:
            raise self._explained(self._outage, f"has no {wanted} in the cache")
        raise InputError(
            f"{self.name!r} is no folder, and the hub has no {wanted} under that name. "
            "Check the name, --model_revision and --subfolder."
        )

    def files_in(self, folder: str) -> list[str]:
        """Empty on a hub that does not list folders, as for Transformers."""
        if not self.is_online:
            return []
        with self._explaining_errors(), contextlib.suppress(errors.HfHubHTTPError):
            entries = huggingface_hub.HfApi().list_repo_tree(
                self.name, self._path_of(folder), revision=self.revision
            )
            return [f"{folder}/{PurePosixPath(entry.path).name}" for entry in entries]
        return []

    def _path_of(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder, file))

    def _cached(self, file: str) -> object:
        return huggingface_hub.try_to_load_from_cache(
            self.name, self._path_of(file), revision=self.revision
        )

    def _find_outage(self, configs: Sequence[str]) -> Exception | None:
        """Asked once, since the client would retry for half a minute on each file."""
        cached = [file for file in configs if isinstance(self._cached(file), str)]
        if not cached:
            return None
        url = huggingface_hub.hf_hub_url(
            self.name, self._path_of(cached[0]), revision=self.revision
        )
        try:
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:
            return None if _means_no_such_file(error) else error
        return None

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client raises its HTTP library's errors too.
            raise self._explained(error, "is no folder") from error

    def _explained(self, error: Exception, local_cause: str) -> LongtuneError:
        name = self.name
        if isinstance(error, errors.GatedRepoError):
            return InputError(
                f"{name} is gated. Accept its licence on its page at the hub, and log in with "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.HFValidationError):
            return InputError(f"There is no folder {name!r} (seen from {Path.cwd()}).")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return MachineError(f"No room to download {name}. Set HF_HOME elsewhere.")
        cause = one_line(_cause_of(error))
        return InputError(f"{name!r} {local_cause}, and the hub did not give it: {cause}")


def _cause_of(error: Exception) -> BaseException:
    """The client reports every failed request as a file that is not in the cache."""
    is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
    return (error.__cause__ or error) if is_wrapped else error


def _means_no_such_file(error: Exception) -> bool:
    """A mirror may answer with a bare 404, which the client takes for a lost connection."""
    cause = _cause_of(error)
    return (
        isinstance(cause, errors.HfHubHTTPError)
        and cause.response.status_code == HTTPStatus.NOT_FOUND
    )
