"""The ``lightning-ext`` command. Nothing here imports torch until there is work to do."""

import sys

from lightning_ext.cli._help import answer, command_fault

__all__ = ["main"]


def main(args: list[str] | None = None) -> None:
    """Run the command with these arguments, or else with the process's own.

    Example:
        >>> main(["fit", "--data.train_file", "train.csv"])  # doctest: +SKIP
    """
    arguments = sys.argv[1:] if args is None else args
    if (text := answer(arguments)) is not None:
        print(text)
        sys.exit(0)
    if (fault := command_fault(arguments)) is not None:
        sys.exit(f"Error: {fault}")
    from lightning_ext.cli._console import dispatch

    dispatch(arguments)
