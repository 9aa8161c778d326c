"""A file of lines that one run appends to. It keeps them even if it is removed or moved."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from longtune.errors import InputError


class GrowingFile:
    """Its methods raise OSError if the disk fails."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0  # the bytes that this run has written or kept
        self.file = _open_locked(path)

    def keep(self, size: int) -> None:
        self.file.truncate(size)
        self.size = size

    def append(self, line: bytes) -> None:
        self.file.write(line)
        self.file.flush()
        self.size += len(line)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self.file.fileno()))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def was_edited(self) -> bool:
        return self.size > 0 and os.fstat(self.file.fileno()).st_size != self.size

    def put_back(self) -> bool:
        """Copies its lines back to its path. False if another file is there, or copying fails."""
        with contextlib.suppress(OSError):
            if not self.path.exists():
                self._continue_in(self.path)
                return True
        return False

    def put_aside(self) -> None:
        """Copies its lines to a new `path`: in the same folder, or else among temporary files."""
        is_writable = self.path.parent.is_dir() and os.access(self.path.parent, os.W_OK)
        folder = self.path.parent if is_writable else None
        descriptor, name = tempfile.mkstemp(self.path.suffix, f"{self.path.stem}-kept-", folder)
        os.close(descriptor)
        self._continue_in(Path(name))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()

    def _continue_in(self, path: Path) -> None:
        with contextlib.ExitStack() as closing:
            copy = closing.enter_context(_open_locked(path))
            if self.size > 0:
                self.file.seek(0)
                shutil.copyfileobj(self.file, copy)
                copy.flush()
                os.fsync(copy.fileno())
            closing.pop_all()
        self.close()
        self.path, self.file = path, copy


def _open_locked(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InputError(f"Another run is writing {path}. Name another file.") from None
    except OSError:  # The file system has no locks, so go on without one.
        pass
    return file
