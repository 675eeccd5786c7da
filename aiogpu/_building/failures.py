"""Words the errors of lost workers, and makes one error out of those of many parts."""

import re
from collections.abc import Iterable, Sequence

from aiogpu._building.pool import WorkerLostError
from aiogpu._errors import BuildError, BuildTimeoutError, Error
from aiogpu._languages.diagnostics import format_diagnostic

_SHOWN = 20
# A quoted source line and its caret belong to the message above them.
_MESSAGE_START = re.compile(r"\n(?!(?:.*+\n)?[ \t~|]*+\^[ \t~^]*+$)", re.M)


def subject(file: str, names: Sequence[str] = ()) -> str:
    if not names:
        return file
    listed = ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" * (len(names) > 8))
    return f"{'kernel' if len(names) == 1 else 'kernels'} {listed} of {file}"


def lost_error(lost: WorkerLostError, what: str, timeout: float) -> BuildError:
    if lost.timed_out:
        return BuildTimeoutError(
            f"the compiler was stopped after {timeout:g} s on {what}; "
            "raise timeout= if it is slow and not hung",
            lost.output,
        )
    how = "was killed" if lost.ending in ("SIGKILL", "SIGTERM") else "crashed"
    hint = ", perhaps for lack of memory" if lost.ending == "SIGKILL" else ""
    message = f"the compiler {how} ({lost.ending}{hint}) on {what}\n{lost.output}"
    return BuildError(message.rstrip(), lost.output)


def as_error(error: Exception) -> Error:
    """No other exception reaches the user except as a cause."""
    # Our frames tell the user nothing, and would keep the build's kernels alive.
    if isinstance(error, Error):
        if isinstance(error.__cause__, WorkerLostError):
            error.__cause__.__traceback__ = None
        return error.with_traceback(None)
    wrapped = BuildError(f"the build failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def merge_logs(logs: Iterable[str]) -> str:
    """Every part repeats what there is to say of shared code. This says it once."""
    distinct = list(dict.fromkeys(filter(None, map(str.strip, logs))))
    if len(distinct) == 1:
        return distinct[0]
    return "\n".join(dict.fromkeys(each for log in distinct for each in _MESSAGE_START.split(log)))


def merge_errors(errors: Sequence[Error]) -> Error:
    builds = [error for error in errors if isinstance(error, BuildError)]
    if len({str(error) for error in errors}) == 1 or not builds:
        return errors[0]
    diagnostics = dict.fromkeys(each for error in builds for each in error.diagnostics)
    headlines, others = [], []
    for error in errors:
        if any(each.severity == "error" for each in getattr(error, "diagnostics", ())):
            headlines.append(str(error).partition("\n")[0])
        else:
            others.append(str(error))
    placed = [format_diagnostic(each) for each in diagnostics if each.severity == "error"]
    lines = [*dict.fromkeys(others), *headlines[:1], *placed]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"({len(lines) - _SHOWN} more)"]
    timed_out = any(isinstance(error, BuildTimeoutError) for error in errors)
    kind = BuildTimeoutError if timed_out else BuildError
    return kind("\n".join(lines), merge_logs(error.log for error in builds), diagnostics)
