"""Run a command, and turn what a user can mend into one message."""

import errno
import gc
import re
import sys

from lightning_ext._core import InputError, MissingExtraError, UntestedVersionError, for_terminal
from lightning_ext.cli._console import plain_messages

_DISK_ERRORS = {errno.EACCES, errno.EDQUOT, errno.EEXIST, errno.ENOSPC, errno.ENOTDIR, errno.EROFS}
# The readers name their arguments as Python does. One followed by its flag in brackets is left.
_DATA_ARGUMENT = re.compile(r"(?<= )(?=(text|label)_column\b(?!.*--data\.))")


def dispatch(arguments: list[str]) -> None:
    """Run the command that the arguments name."""
    try:
        with plain_messages():
            if arguments[:1] == ["report"]:
                from lightning_ext.cli._report import run

                run(arguments[1:])
            elif arguments[:1] == ["compare"]:
                from lightning_ext.cli._report import compare

                compare(arguments[1:])
            else:
                _run(arguments)
    except (ValueError, MissingExtraError, UntestedVersionError) as error:
        cause: BaseException | None = error
        while cause is not None:  # jsonargparse wraps what a constructor raises
            if isinstance(cause, InputError | MissingExtraError | UntestedVersionError):
                sys.exit(f"Error: {for_terminal(_DATA_ARGUMENT.sub('--data.', str(cause)))}")
            cause = cause.__cause__
        raise
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        sys.exit(
            f"Error: {for_terminal(error)}. Check the path, its permissions and the free space."
        )


def _run(arguments: list[str]) -> None:
    # Lightning's imports make a great many objects that never die, which the garbage collector
    # would walk over and over: while they are made, and all through training.
    collecting = gc.isenabled()
    gc.disable()
    try:
        if arguments[:1] == ["export"]:
            from lightning_ext.cli._export import run

            arguments = arguments[1:]
        else:
            from lightning_ext.cli._commands import run
    finally:
        if collecting:
            gc.enable()
    gc.freeze()
    try:
        run(arguments)
    finally:
        gc.unfreeze()
