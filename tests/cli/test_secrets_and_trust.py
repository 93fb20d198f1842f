"""No secret leaves the machine's own config.yaml, and a checkpoint runs nothing unannounced."""

import os
import stat
import sys
from importlib import invalidate_caches
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.loggers import Logger

from lightning_ext import InputError, SequenceClassifier, TextClassificationData
from lightning_ext._utils.redaction import for_terminal, redact
from lightning_ext.cli import main
from tests.cli.test_commands import BEST, ON_CPU, RUN, fit, new_texts
from tests.support.models import Regressor, labelled_texts, make_encoder
from tests.support.trainers import quiet_trainer

SECRET = "s3cr3t"
RECEIVED = []


class Remote(Logger):
    name, version = "remote", 0

    def __init__(self, api_key: str = "", uri: str = "", options: dict | None = None):
        super().__init__()

    def log_hyperparams(self, params):
        RECEIVED.append(params)

    def log_metrics(self, metrics, step=None):
        pass


class Gated(SequenceClassifier):
    def __init__(self, hf_token: str | None = None, pad_token: str = "[PAD]"):
        super().__init__()
        self.hf_token, self.pad_token = hf_token, pad_token


def test_a_secret_reaches_nothing_but_a_config_that_only_its_owner_can_read(capsys):
    settings = {
        "api_key": SECRET,
        "uri": f"https://ana:{SECRET}@example.invalid/x?sig={SECRET}",
        "options": {"stores": [{"password": SECRET}]},
    }
    logger = {"class_path": f"{__name__}.Remote", "init_args": settings}
    Path("run.yaml").write_text(yaml.safe_dump({"trainer": {"logger": [logger]}}))
    model = [f"--model={__name__}.Gated", f"--model.hf_token={SECRET}", "--model.pad_token=<p>"]
    fit("--config=run.yaml", *model)
    printed = "".join(capsys.readouterr())
    assert "only you can read it" in printed
    assert "example.invalid" in str(RECEIVED)
    assert SECRET not in printed + str(RECEIVED)
    holding = [p for p in RUN.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]
    assert holding == [RUN / "config.yaml"]
    assert stat.S_IMODE(holding[0].stat().st_mode) == 0o600
    with pytest.warns(UserWarning, match="could not store the argument hf_token"):
        restored = SequenceClassifier.load_from_checkpoint(BEST)
    assert (restored.hf_token, restored.pad_token) == (None, "<p>")


def test_a_config_without_a_secret_is_an_ordinary_file(capsys):
    fit()
    assert "only you" not in capsys.readouterr().err
    assert (RUN / "config.yaml").stat().st_mode == Path("train.csv").stat().st_mode


@pytest.mark.parametrize(
    "arguments",
    [
        [f"--trainer.logger.api_key={SECRET}"],
        ["--no_such.api_key", SECRET],
        [f"--data.train_file=ftp://ana:{SECRET}@example.invalid/rows.csv"],
        [f"--trainer.logger={{class_path: NoSuch, init_args: {{api_key: {SECRET}}}}}"],
    ],
)
def test_an_error_does_not_repeat_a_secret(arguments, capsys):
    with pytest.raises(SystemExit, match="Error: ") as stopped:
        main(["fit", *arguments])
    assert SECRET not in str(stopped.value) + "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "name", ["API_KEY", "apiKey", "token", "a.token", "aws_secret_access_key", "client_secret"]
)
def test_secrets_are_known_by_their_names(name):
    assert redact("", {name: "x", "pad_token": "x", "sort_key": "x", "max_tokens": "x"}) == {
        name: "(hidden)",
        "pad_token": "x",
        "sort_key": "x",
        "max_tokens": "x",
    }
    message = "inputs holds the token id 51, but has no token, so see\n\tthe docs"
    assert for_terminal(message) == message


@pytest.fixture
def gift(monkeypatch):
    """Return a function that plants a module, and a checkpoint that names a class in it."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    before = set(sys.modules)

    def plant(file, class_path):
        trainer = quiet_trainer()
        trainer.fit(SequenceClassifier(), TextClassificationData(labelled_texts(30)))
        (RUN / "checkpoints").mkdir(parents=True)
        trainer.save_checkpoint("gift.ckpt")
        checkpoint = torch.load("gift.ckpt")
        checkpoint["lightning_ext"]["class_path"] = class_path
        torch.save(checkpoint, "gift.ckpt")
        Path(file).parent.mkdir(exist_ok=True)
        code = "open('RAN', 'w').close()\nfrom lightning_ext import SequenceClassifier as Mine\n"
        Path(file).write_text(code)
        invalidate_caches()
        return ["predict", "--ckpt_path=gift.ckpt", f"--data.predict_file={new_texts()}", ON_CPU]

    yield plant
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in ("lightning_logs", "planted", "notes"):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "class_path", "message"),
    [
        (RUN / "notes.py", "lightning_logs.version_0.notes.Mine", "inside the run folder"),
        (RUN / "__init__.py", "lightning_logs.version_0.absent.Mine", "inside the run folder"),
        ("planted/__main__.py", "planted.__main__.Mine", "would run its program"),
        ("planted/__main__.py", "planted.__main__.deeper.Mine", "would run its program"),
    ],
)
def test_a_module_in_a_runs_folder_or_a_main_is_refused(gift, file, class_path, message):
    with pytest.raises(SystemExit, match=message):
        main(gift(file, class_path))
    assert not Path("RAN").exists()


def test_the_runs_folder_is_refused_also_from_inside_it(gift, monkeypatch):
    gift(RUN / "notes.py", "notes.Mine")
    monkeypatch.syspath_prepend(RUN.resolve())
    with pytest.raises(InputError, match="inside the run folder"):
        SequenceClassifier.load_from_checkpoint("gift.ckpt")
    assert not Path("RAN").exists()


def test_an_own_module_is_named_before_it_is_imported_unless_the_file_is_not_trusted(gift, capsys):
    command = gift("planted.py", "planted.Mine")
    Path("checkpoints").mkdir(), Path("config.yaml").touch()  # as a project may have
    with pytest.raises(SystemExit, match="may not import planted: it is not trusted"):
        main([*command, "--trust_checkpoint=false"])
    assert not Path("RAN").exists()
    main(command)
    assert f"Importing planted from {Path.cwd() / 'planted.py'}" in capsys.readouterr().err
    main([*command, "--trust_checkpoint=false"])  # it is imported by now
    assert Path("predictions.csv").exists()


def test_an_untrusted_checkpoint_downloads_nothing():
    model, trainer = SequenceClassifier(make_encoder("pretrained")), quiet_trainer()
    trainer.fit(model, TextClassificationData(labelled_texts(30)))
    trainer.save_checkpoint("model.ckpt")
    restored = SequenceClassifier.load_from_checkpoint("model.ckpt", trust_checkpoint=False)
    assert restored.classify(["my fox"]) == model.classify(["my fox"])
    encoder = torch.load("model.ckpt")["hyper_parameters"]["encoder"]
    for arguments in (
        {"encoder": encoder | {"init_args": {"name": "bert"}}},
        {"encoder": encoder | {"init_args": {"architecture": '{"a": {"backbone": "bert"}}'}}},
        {"metrics": {"class_path": "torchmetrics.text.CharErrorRate"}},
    ):
        checkpoint = torch.load("model.ckpt")
        checkpoint["hyper_parameters"] |= arguments
        torch.save(checkpoint, "gift.ckpt")
        with pytest.raises(InputError, match=r"not trusted, and its .* may download"):
            SequenceClassifier.load_from_checkpoint("gift.ckpt", trust_checkpoint=False)
    with pytest.raises(InputError, match="can run any code"):
        Regressor.load_from_checkpoint("gift.ckpt", trust_checkpoint=False, weights_only=False)


def test_output_replaces_no_input_however_it_is_spelt(monkeypatch):
    fit()
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("link.csv").symlink_to(new_texts()), os.link("new.csv", "hard.csv")
    Path("run.yaml").write_text("seed_everything: 1")
    command = ["predict", f"--ckpt_path={BEST}", "--config=run.yaml", ON_CPU]
    command.append("--data.predict_file=~/new.csv")
    for output in ("new.csv", "~/new.csv", "link.csv", "hard.csv", f"./{BEST}", "run.yaml"):
        with pytest.raises(SystemExit, match="is also --"):
            main([*command, f"--output={output}"])
    Path("texts").mkdir(), Path("texts/1.txt").write_text("a fox")
    with pytest.raises(SystemExit, match="or lies in it"):
        main([*command, "--data.predict_file=texts", "--output=texts/1.txt"])
    main([*command, "--output=~/out.csv"])
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    main([*command, "--output=pipe"])
    assert os.read(reader, 10_000) == Path("out.csv").read_bytes()
    assert Path("pipe").is_fifo()
    os.close(reader)


def test_a_folder_that_cannot_be_made_or_a_checkpoint_that_does_not_fit_gets_one_message():
    fit()
    stored = torch.load(BEST)
    torch.save(stored | {"hyper_parameters": stored["hyper_parameters"] | {"foo": 1}}, "a.ckpt")
    del stored["state_dict"]["head.bias"]
    torch.save(stored, "b.ckpt")
    for path, message in ("a.ckpt", "argument 'foo'"), ("b.ckpt", r"do not fit.*head\.bias"):
        with pytest.raises(SystemExit, match=message):
            main(["predict", f"--ckpt_path={path}", "--data.predict_file=train.csv"])
    with pytest.raises(SystemExit, match=r"Error: .*train\.csv.*Check the path"):
        fit("--trainer.default_root_dir=train.csv")
