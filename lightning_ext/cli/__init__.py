"""The ``lightning-ext`` command."""

import argparse
import sys
from pathlib import Path

from lightning_ext._core import InputError, MissingExtraError, UntestedVersionError
from lightning_ext.cli._console import plain_messages

__all__ = ["main"]


def main(args: list[str] | None = None) -> None:
    """Run the command with these arguments, or else with the process's own."""
    arguments = sys.argv[1:] if args is None else args
    try:
        with plain_messages():
            if arguments[:1] == ["report"]:
                _report(arguments[1:])
            else:
                from lightning_ext.cli._commands import run

                run(arguments)
    except (ValueError, MissingExtraError, UntestedVersionError) as error:
        cause: BaseException | None = error
        while cause is not None:  # jsonargparse wraps what a constructor raises
            if isinstance(cause, InputError | MissingExtraError | UntestedVersionError):
                sys.exit(f"Error: {cause}")
            cause = cause.__cause__
        raise


def _report(arguments: list[str]) -> None:
    from lightning_ext.report import write_report

    parser = argparse.ArgumentParser("lightning-ext report", description="Show a run as one page.")
    parser.add_argument("run_folder", type=Path, help="such as lightning_logs/version_0")
    parser.add_argument("--output", type=Path, help="by default, report.html in that folder")
    options = parser.parse_args(arguments)
    print(f"Report: {write_report(options.run_folder, options.output)}")
