"""Write the report to a file."""

from pathlib import Path

from lightning_ext._core import InputError, replacing
from lightning_ext.report._page import render
from lightning_ext.report._run import read_run


def write_report(run_folder: str | Path, output: str | Path | None = None) -> Path:
    """Turn a run's folder into one HTML file that needs no server and no network.

    Args:
        run_folder: The ``log_dir`` of a ``JSONLogger`` or a ``CSVLogger``. The run may still be
            going, or have been killed.
        output: An ``.html`` file, or a folder to put ``report.html`` in. By default, the run's.

    Returns:
        The file's path.
    """
    folder = Path(run_folder).expanduser()
    path = folder if output is None else Path(output).expanduser()
    run = read_run(folder)
    if path.is_dir():
        path /= "report.html"
    elif path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"output is {path}, but must be an existing folder or end in .html.")
    page = render(run).encode(errors="backslashreplace")
    try:
        with replacing(path) as partial:  # so that a browser never loads half a page
            partial.write_bytes(page)
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}). Pass another output.") from error
    return path
