"""No secret is written anywhere, no text is uploaded, and a checkpoint runs nothing unasked."""

import logging
import os
import sys
import zipfile
from argparse import Namespace
from functools import cached_property
from importlib import invalidate_caches
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import Logger

from lightning_ext import (
    InputError,
    LogFile,
    SequenceClassifier,
    ShareExamples,
    TextClassificationData,
    default_callbacks,
)
from lightning_ext._utils.redaction import for_terminal, redact
from lightning_ext.cli import main
from lightning_ext.report import write_report
from tests.cli.test_commands import BEST, ON_CPU, RUN, fit, new_texts
from tests.support.backends import BACKENDS, make_logger, read_back
from tests.support.models import labelled_texts, make_encoder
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


def test_a_secret_of_the_command_is_in_no_file_or_output_and_must_be_given_again(capsys):
    settings = {
        "api_key": SECRET,
        "uri": f"https://ana:{SECRET}@example.invalid/x?sig={SECRET}",
        "options": {"stores": [{"password": SECRET}]},
    }
    logger = {"class_path": f"{__name__}.Remote", "init_args": settings}
    Path("run.yaml").write_text(yaml.safe_dump({"trainer": {"logger": [logger]}}))
    model = [f"--model={__name__}.Gated", f"--model.hf_token={SECRET}", "--model.pad_token=<p>"]
    for shows in ("--print_config", "--help=all"):
        with pytest.raises(SystemExit):
            fit("--config=run.yaml", *model, shows)
    fit("--config=run.yaml", *model)
    printed = "".join(capsys.readouterr())
    assert all("example.invalid" in text for text in (str(RECEIVED), printed))
    assert SECRET not in printed + str(RECEIVED)
    assert not holding(SECRET, RUN)
    with pytest.warns(UserWarning, match="could not store the argument hf_token"):
        restored = SequenceClassifier.load_from_checkpoint(BEST)
    assert (restored.hf_token, restored.pad_token) == (None, "<p>")
    with pytest.raises(SystemExit, match=r"give this setting again: --trainer\.logger\.api_key"):
        fit(f"--config={RUN}/config.yaml")
    fit(f"--config={RUN}/config.yaml", "--config=run.yaml", model[1])


def holding(text, folder):
    """Return the files that hold a text, also inside an archive."""

    def content(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in content(path)]


PLANTED = {
    "openai_key": SECRET,
    "wandbToken": SECRET,
    "db_pwd": SECRET,
    "acme_key": f"{SECRET}0of0mine",
    "login": f"postgresql://ana:{SECRET}@db.invalid/texts",
    "query": f"postgresql://db.invalid/texts?user=ana&password={SECRET}",
    "dsn": f"Server=db.invalid;Pwd={SECRET};",
    "note": f"sk-{SECRET * 4}",
    "headers": {"Authorization": f"Bearer {SECRET}"},
    "stores": [{"client_secret": SECRET}],
    "options": Namespace(password=SECRET),
}
HARMLESS = {"sort_key": "harmless_length_0", "eos_token": "<|harmless|>", "max_tokens": 77}


class WithServices(SequenceClassifier):
    def __init__(self, **services):
        super().__init__(embedding_dim=4)
        self.save_hyperparameters()


class DataWithServices(TextClassificationData):
    def __init__(self, rows, **services):
        super().__init__(rows, val_fraction=0.4)
        self.save_hyperparameters(ignore="rows")


@pytest.mark.parametrize("shares", [False, True])
def test_no_logger_gets_a_secret_and_no_tracker_a_text_unless_it_is_asked_for(shares):
    loggers = [make_logger(backend, "logs") for backend in BACKENDS]
    rows = [(f"zebrafinch {text}", "ab"[i % 2]) for i, (text, _) in enumerate(labelled_texts(60))]
    callbacks = [*default_callbacks(), LogFile(), ModelCheckpoint("logs/checkpoints")]
    callbacks += [LambdaCallback(on_train_end=lambda *_: logging.warning("Used %s", PLANTED))]
    callbacks += [ShareExamples()] if shares else []
    trainer = quiet_trainer(logger=loggers, callbacks=callbacks, enable_checkpointing=True)
    services = PLANTED | HARMLESS
    trainer.fit(WithServices(**services), DataWithServices(rows, **services))
    write_report(loggers[-1].log_dir)
    for logger in loggers:
        assert "val/loss" in read_back(logger).scalars

    assert holding(SECRET, "logs") == []
    assert all(holding("harmless_length_0", f"logs/{backend}") for backend in BACKENDS)
    stored = torch.load(trainer.checkpoint_callback.best_model_path)
    assert stored["hyper_parameters"] == stored["datamodule_hyper_parameters"] == HARMLESS
    with_texts = {backend for backend in BACKENDS if holding("zebrafinch", f"logs/{backend}")}
    assert with_texts == (set(BACKENDS) if shares else {"tensorboard", "csv", "json"})


class NotesTheCommand(Remote):
    """As W&B and Comet do when they start, though not with the settings of these tests."""

    @cached_property
    def experiment(self):
        return RECEIVED.append(list(sys.argv))


def test_a_tracker_does_not_see_a_secret_on_the_command_line(monkeypatch):
    flags = [f"--model={__name__}.Gated", "--model.hf_token", SECRET]
    monkeypatch.setattr(sys, "argv", ["lightning-ext", *flags])
    fit(*flags, f"--trainer.logger={__name__}.NotesTheCommand")
    assert ["lightning-ext", *flags[:2], "(hidden)"] in RECEIVED
    assert SECRET not in str(RECEIVED)
    assert sys.argv[-1] == SECRET  # with which Lightning starts the other ranks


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
    "name",
    ["API_KEY", "apiKey", "token", "a.token", "aws_secret_access_key", "client_secret", "DB_PASS"],
)
def test_secrets_are_known_by_their_names(name):
    assert redact("", {name: "x", "pad_token": "x", "sort_key": "x", "max_tokens": "x"}) == {
        name: "(hidden)",
        "pad_token": "x",
        "sort_key": "x",
        "max_tokens": "x",
    }
    ordinary = {"cache_key": "resnet50_v2_final", "answer_key": "sentence1", "first_pass": "greedy"}
    ordinary |= {"class_weights": {"password": 2.0}, "loss": {"token": {"class_path": "a.B"}}}
    assert redact("", ordinary) is ordinary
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
        main([*gift(file, class_path), "--trust_checkpoint=true"])
    assert not Path("RAN").exists()


def test_the_runs_folder_is_refused_also_from_inside_it(gift, monkeypatch):
    gift(RUN / "notes.py", "notes.Mine")
    monkeypatch.syspath_prepend(RUN.resolve())
    with pytest.raises(InputError, match="inside the run folder"):
        SequenceClassifier.load_from_checkpoint("gift.ckpt", trust_checkpoint=True)
    assert not Path("RAN").exists()


@pytest.mark.parametrize("leave", ["--trust_checkpoint=true", "--model=planted.Mine"])
def test_a_module_that_only_the_checkpoint_names_is_imported_only_on_request(gift, leave):
    command = gift("planted.py", "planted.Mine")
    Path("checkpoints").mkdir(), Path("config.yaml").touch()  # as a project may have
    for refused in (command, ["export", command[1]], ["fit", command[1]]):
        with pytest.raises(SystemExit, match=r"importing planted would run.*--trust_checkpoint"):
            main(refused)
    with pytest.raises(InputError, match="importing planted would run"):
        SequenceClassifier.load_from_checkpoint("gift.ckpt")
    assert not Path("RAN").exists()
    main([*command, leave])
    assert Path("predictions.csv").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"trainer": {"callbacks": [{"class_path": "planted.Mine"}]}},
        {"trainer": {"callbacks": '{"class_path": "planted.Mine"}'}},
        {"trainer": {"logger": "WandbLogger"}},
        {"trainer": {"strategy": "planted.Mine"}},
        {"data": {"class_path": "planted.Mine"}},
        *(
            {"trainer": {"callbacks": [{"class_path": f"lightning.pytorch.callbacks.{c}"} | a]}}
            for c, a in [
                ("LambdaCallback", {"init_args": {"setup": "planted.Mine"}}),
                ("ModelCheckpoint", {"init_args": {"dirpath": "../elsewhere"}}),
            ]
        ),
    ],
)
def test_resuming_takes_no_setting_that_runs_uploads_or_writes_from_a_stranger(gift, settings):
    gift("planted.py", "lightning_ext.SequenceClassifier")
    stored = {"format_version": 3, "seed_everything": 0} | settings
    torch.save(torch.load("gift.ckpt") | {"lightning_ext_settings": stored}, "gift.ckpt")
    with pytest.raises(SystemExit, match="not taken from a file that is not trusted"):
        fit("--ckpt_path=gift.ckpt")
    assert not Path("RAN").exists()


def test_an_untrusted_checkpoint_downloads_nothing():
    model, trainer = SequenceClassifier(make_encoder("pretrained")), quiet_trainer()
    trainer.fit(model, TextClassificationData(labelled_texts(30)))
    trainer.save_checkpoint("model.ckpt")
    restored = SequenceClassifier.load_from_checkpoint("model.ckpt")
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
            SequenceClassifier.load_from_checkpoint("gift.ckpt")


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
