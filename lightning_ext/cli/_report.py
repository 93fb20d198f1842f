"""The ``report`` command, and the report of a run on a remote store."""

import argparse
import tempfile
from pathlib import Path

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_ext._core import InputError, for_terminal, local_path, write_file
from lightning_ext.report import write_report


def run(arguments: list[str]) -> None:
    """Parse the arguments and write the report."""
    parser = argparse.ArgumentParser("lightning-ext report", description="Show a run as one page.")
    parser.add_argument("run_folder", help="a path, such as lightning_logs/version_0, or a URL")
    parser.add_argument("--output", type=Path, help="by default, report.html in that folder")
    options = parser.parse_args(arguments)
    print(for_terminal(f"Report: {report_on(options.run_folder, options.output)}"))


def report_on(folder: str, output: Path | None = None) -> str:
    """Write the report on the run at a path or a URL, and return where it is."""
    if local := local_path(folder):
        return str(write_report(local, output))
    folder, store = folder.rstrip("/"), get_filesystem(folder)
    if not store.exists(folder):
        raise InputError(f"{folder} does not exist. Pass a run's folder.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, Path(folder).name)
        store.get(folder, str(copy), recursive=True)
        page = write_report(copy, output)
        if output is not None:
            return str(page)
        write_file(f"{folder}/{page.name}", page.read_bytes())
    return f"{folder}/{page.name}"
