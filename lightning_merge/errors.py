"""What the package raises and warns with when an input is at fault."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem that the user can fix. The message names the input, the cause and the fix."""

    exit_status = 2


class SharedError(UserError):
    """A UserError that every rank raises together, so that only one of them needs to print it."""


class InputWarning(UserWarning):
    """An input is usable, but may not be what the user meant."""


@contextmanager
def reported_errors() -> Iterator[None]:
    """For a program: a UserError becomes one message and its exit status."""
    try:
        yield
    except UserError as error:
        # Lightning kills the first process as soon as a child fails, which would hide its message and exit status.
        if isinstance(error, SharedError) and os.environ.get("LOCAL_RANK", "0") != "0":
            return
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def unknown(what: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among the known ones, with the nearest as a suggestion."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    suggestion = f" Did you mean '{nearest[0]}'?" if nearest else ""
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 30 else ""
    return UserError(f"Unknown {what} '{name}'.{suggestion}{choices}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
