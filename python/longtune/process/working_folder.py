"""Keeps a run's relative paths as they were at its start, wherever the user's code goes."""

import contextlib
import os


class WorkingFolder:
    """The run and the user's code take turns, each in its own working folder."""

    def __init__(self) -> None:
        self._runs = _current()
        self._users: int | None = None  # while the process is in the run's folder instead

    def go_to_runs(self) -> None:
        with contextlib.suppress(OSError):  # A folder may have lost its permissions.
            if self._runs is not None and not os.path.samestat(os.stat("."), os.stat(self._runs)):
                self._users = _current()
                os.fchdir(self._runs)

    def go_to_users(self) -> None:
        users, self._users = self._users, None
        if users is not None:
            with contextlib.suppress(OSError):
                os.fchdir(users)
            os.close(users)

    def close(self) -> None:
        self.go_to_users()
        runs, self._runs = self._runs, None
        if runs is not None:
            os.close(runs)


def _current() -> int | None:
    """A descriptor stays valid if the folder is renamed or removed."""
    try:
        return os.open(".", os.O_PATH)
    except OSError:
        return None
