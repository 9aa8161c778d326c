"""The errors that longtune raises, one for each exit code of the command line."""


class LongtuneError(Exception):
    """The run failed."""

    exit_code = 1
    shown = False  # whether another rank has already shown it to the user


class InputError(LongtuneError, ValueError):
    """An option, a data row or a model file is invalid."""

    exit_code = 2


class DoesNotFitError(LongtuneError):
    """No layout fits the memory."""

    exit_code = 3


class MachineError(LongtuneError):
    """The machine prevents the run: its devices, driver or disk."""

    exit_code = 4


class StoppedError(LongtuneError):
    """A signal stopped the run, and its work is saved."""

    exit_code = 75


BY_EXIT_CODE = {kind.exit_code: kind for kind in LongtuneError.__subclasses__()} | {
    LongtuneError.exit_code: LongtuneError
}


def one_line(error: BaseException) -> str:
    """A library's error message, on one line."""
    return " ".join(str(error).split())
