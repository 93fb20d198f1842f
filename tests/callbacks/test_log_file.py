import logging
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_ext import LogFile
from tests.callbacks.toys import Scripted, fit, numbers


def saying(message, name="user"):
    return Scripted(lambda module, loss: logging.getLogger(name).warning(message) or loss)


def test_records_are_appended_in_the_runs_folder_during_the_run_only(monkeypatch):
    monkeypatch.setattr(logging.getLogger("apart"), "propagate", False)
    for model in (saying("first, über"), saying("second", "apart.inside")):
        fit(model, [LogFile()], numbers([1]), logger=CSVLogger("runs", version=0))
    logging.getLogger("user").warning("afterwards")
    text = Path("runs/lightning_logs/version_0/run.log").read_text(encoding="utf-8")
    said = [line.split(" WARNING ")[1] for line in text.splitlines() if " WARNING " in line]
    assert said == ["user: first, über", "apart.inside: second"]
    assert text.count("`max_epochs=1` reached") == 2


def test_the_console_keeps_warnings_when_logging_is_not_configured(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    fit(saying("look out"), [LogFile()], numbers([1]))
    assert capsys.readouterr().err.count("look out") == 1


def test_a_crash_leaves_its_traceback():
    callback = LogFile("logs/train.txt")
    with pytest.raises(ZeroDivisionError):
        fit(Scripted(lambda module, loss: 1 / 0), [callback], numbers([1]))
    assert callback.path.read_text().endswith("ZeroDivisionError: division by zero\n")


def test_a_file_that_cannot_be_opened_costs_a_warning():
    Path("run.log").mkdir()
    with pytest.warns(UserWarning, match="LogFile cannot open"):
        fit(saying("x"), [LogFile()], numbers([1]), logger=False)


def test_a_full_disk_costs_one_warning(monkeypatch):
    def fail(handler):
        raise OSError("No space left on device")

    monkeypatch.setattr(logging.FileHandler, "flush", fail)
    with pytest.warns(UserWarning, match="LogFile cannot write") as caught:
        fit(saying("x"), [LogFile()], numbers([1, 2]))
    assert sum("LogFile" in str(warning.message) for warning in caught) == 1
