"""The short help. It is written out, because the real parser takes seconds to import torch."""

import textwrap
from dataclasses import dataclass
from difflib import get_close_matches

from lightning_ext import __version__

_WIDTH, _INDENT = 100, 36


@dataclass(frozen=True)
class Option:
    """One entry of a command's help.

    Attributes:
        flag: As it is typed.
        value: What stands for its value.
        text: What it is for.
        default: What the command uses without it, if it uses anything.
    """

    flag: str
    value: str
    text: str
    default: str | None = None

    def __str__(self) -> str:
        start = f"  {self.flag} {self.value}".rstrip()
        text = self.text + (f" (default: {self.default})" if self.default else "")
        lines = textwrap.wrap(text.strip(), _WIDTH - _INDENT, break_on_hyphens=False) or [""]
        lines = lines if len(start) + 2 <= _INDENT else ["", *lines]
        return (start.ljust(_INDENT) + f"\n{'':{_INDENT}}".join(lines)).rstrip()


@dataclass(frozen=True)
class Command:
    """A command's help: what it does, a typical call, and its options under their headings."""

    summary: str
    usage: str
    sections: dict[str, tuple[Option, ...]]

    @property
    def options(self) -> dict[str, Option]:
        """All of them, by flag."""
        return {option.flag: option for own in self.sections.values() for option in own}


_CHECKPOINT = Option("--ckpt_path", "FILE", "The trained model: RUN/checkpoints/best.ckpt.")
_TRUST = Option(
    "--trust_checkpoint",
    "BOOL",
    "With false, nothing that the checkpoint names is imported or downloaded.",
    "true",
)
_BATCH_SIZE = Option("--data.batch_size", "N", "Rows in a batch, on each device.", "32")
_DEVICES = (
    Option("--trainer.accelerator", "NAME", "cpu, gpu or mps.", "auto"),
    Option("--trainer.devices", "N", "How many of them to use.", "auto"),
)
_ROOT = Option("--trainer.default_root_dir", "DIR", "Where lightning_logs/version_N is made.", ".")
_TEXT_AGAIN = Option("--data.text_column", "COLUMN", "If it is not named as it was in training.")
_TO_SCORE = (
    _TEXT_AGAIN,
    Option("--data.label_column", "COLUMN", "If it is not named as it was in training."),
    _BATCH_SIZE,
    *_DEVICES,
    _ROOT,
    _TRUST,
)

_FIT = {
    "Data": (
        Option(
            "--data.train_file",
            "FILE",
            "CSV, TSV, JSON Lines, Parquet, Excel, a folder for each class, or CoNLL for a tagger.",
        ),
        Option("--data.val_file", "FILE", "Chooses the best checkpoint, and when to stop."),
        Option("--data.val_fraction", "X", "The share to hold out without a val_file.", "0.1"),
        Option("--data.test_file", "FILE", "Scored at the end, with the best checkpoint."),
        Option(
            "--data.text_column",
            "COLUMN",
            "A name or a position, found if left out. For pairs of texts: '[premise, hypothesis]'.",
        ),
        Option(
            "--data.label_column",
            "COLUMN",
            "A name or a position, found if left out. For several columns of targets, a list or "
            "a pattern: '[toxic, insult]', 'score_*'.",
        ),
        Option("--data.label_separator", "TEXT", "What separates the labels in a cell: ';'."),
        Option(
            "--data.max_length",
            "N",
            "Tokens kept of a text. A pretrained encoder has --model.encoder.max_length.",
            "256",
        ),
        _BATCH_SIZE,
    ),
    "Model (with SequenceClassifier's defaults)": (
        Option(
            "--model",
            "CLASS",
            "SequenceRegressor for numbers, TokenClassifier for a tag on each word, or your own "
            "my_module.MyModel.",
            "SequenceClassifier",
        ),
        Option("--model.task", "TASK", "multilabel for several labels in a row.", "multiclass"),
        Option(
            "--model.encoder",
            "NAME",
            "A pretrained model's name or folder, such as sentence-transformers/all-MiniLM-L6-v2, "
            "or RNNEncoder, TransformerEncoder or BagEncoder.",
            "CNNEncoder, beside a linear model of n-grams",
        ),
        Option("--model.class_weights", "WEIGHTS", "balanced weighs rare classes up."),
        Option(
            "--model.learning_rate",
            "X",
            "AdamW's rate before warm-up and decay. Other encoders have other defaults, and "
            "pretrained weights use --model.encoder.learning_rate.",
            "0.002",
        ),
        Option("--model.dropout", "X", "Before the head.", "0.4"),
    ),
    "Run": (
        Option(
            "--trainer.max_epochs",
            "N",
            "Early stopping may end a run sooner.",
            "5 to 50: more for few rows or many classes",
        ),
        *_DEVICES,
        Option("--trainer.precision", "NAME", "bf16-mixed is faster on a GPU.", "32-true"),
        _ROOT,
        Option("--seed_everything", "N", "Seeds the weights and the order of batches.", "0"),
        Option("--config", "FILE", "Options in YAML, such as an earlier run's config.yaml."),
        Option("--ckpt_path", "FILE", "Resumes a run: RUN/checkpoints/last.ckpt."),
    ),
}
_VALIDATE = (
    _CHECKPOINT,
    Option("--data.val_file", "FILE", "The labelled rows."),
    Option("--data.train_file", "FILE", "Instead: scores the rows that fit held out of it."),
    *_TO_SCORE,
)
_TEST = (_CHECKPOINT, Option("--data.test_file", "FILE", "The labelled rows."), *_TO_SCORE)
_PREDICT = (
    _CHECKPOINT,
    Option("--data.predict_file", "FILE", "A table, or a text on each line. It needs no labels."),
    Option("--output", "FILE", "CSV, or by its suffix .jsonl or .parquet.", "predictions.csv"),
    Option("--keep_columns", "COLUMNS", "Input columns to copy, by name or position: '[id, 3]'."),
    Option("--top_k", "N", "Adds the N likeliest labels, or with all, every probability."),
    _TEXT_AGAIN,
    _BATCH_SIZE,
    *_DEVICES,
    _TRUST,
)
_EXPORT = (
    _CHECKPOINT,
    Option("--output", "DIR", "Gets model.onnx, tokenizer.json and config.json.", "model"),
    _TRUST,
    Option("--model", "CLASS", "With --model.NAME, for what the checkpoint could not store."),
)
_REPORT = (
    Option("RUN", "", "A run's folder or URL, such as lightning_logs/version_0."),
    Option("--output", "FILE", "The page.", "RUN/report.html"),
)
_COMPARE = (
    Option("RUN", "", "A run's folder or URL, or a folder of runs, such as lightning_logs."),
    Option("--output", "FILE", "The page.", "runs.html"),
)

COMMANDS = {
    "fit": Command("Train a model, and write its report.", "--data.train_file train.csv", _FIT),
    "validate": Command(
        "Score a checkpoint on validation rows.",
        "--ckpt_path best.ckpt --data.val_file val.csv",
        {"Options": _VALIDATE},
    ),
    "test": Command(
        "Score a checkpoint on test rows, overall and by class.",
        "--ckpt_path best.ckpt --data.test_file test.csv",
        {"Options": _TEST},
    ),
    "predict": Command(
        "Write a checkpoint's answers for new rows.",
        "--ckpt_path best.ckpt --data.predict_file new.csv",
        {"Options": _PREDICT},
    ),
    "export": Command(
        "Write an ONNX model that runs without torch.",
        "--ckpt_path best.ckpt",
        {"Options": _EXPORT},
    ),
    "report": Command("Show a run as one HTML page.", "RUN", {"Options": _REPORT}),
    "compare": Command(
        "Show several runs' scores, settings and curves on one page.",
        "RUN [RUN ...]",
        {"Options": _COMPARE},
    ),
}
TRAINER_COMMANDS = ("fit", "validate", "test", "predict")


def asks_for_all(arguments: list[str]) -> bool:
    """Say whether the arguments hold ``--help all``, which only the real parser can answer."""
    pairs = zip(arguments, [*arguments[1:], ""], strict=False)
    asked = any(a == "--help=all" or (a in ("-h", "--help") and b == "all") for a, b in pairs)
    return asked and arguments[0] in TRAINER_COMMANDS


def answer(arguments: list[str]) -> str | None:
    """Return the help or the version, if that is what the arguments ask for."""
    first = "".join(arguments[:1])
    if first == "--version":
        return f"lightning-ext {__version__}"
    if first in ("-h", "--help", "help"):
        return next((_help(name) for name in arguments[1:2] if name in COMMANDS), _overview())
    if first in COMMANDS and {"-h", "--help"} & {*arguments} and not asks_for_all(arguments):
        return _help(first)
    return None


def command_fault(arguments: list[str]) -> str | None:
    """Say what is wrong with the command. A configuration file in its place may name one."""
    if not arguments:
        return f"A command is needed.\n\n{_overview()}"
    first = arguments[0]
    if first in COMMANDS or first.startswith(("-c", "--c", "--p")):  # --config, --print_config
        return None
    close = get_close_matches(first.lower(), [*COMMANDS, "--help", "--version"], n=1)
    meant = {"train": "fit", "evaluate": "test", "eval": "test"}.get(first, "".join(close))
    hint = f" Did you mean {meant}?" if meant else ""
    return f"{first} is not a command.{hint} Start with one of {', '.join(COMMANDS)}."


def _overview() -> str:
    commands = (f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return "\n".join(
        [
            "usage: lightning-ext COMMAND [options]\n",
            "Train, evaluate and run models of texts and other sequences, and make reports on",
            "the runs of any Lightning model.\n",
            "Commands:",
            *commands,
            "\nTo start:            lightning-ext fit --data.train_file train.csv",
            "A command's options: lightning-ext COMMAND --help",
            "The version:         lightning-ext --version",
        ]
    )


def page(name: str, sections: dict[str, tuple[Option, ...]]) -> str:
    """Return a command's help with these options."""
    command = COMMANDS[name]
    parts = ("\n".join([f"{title}:", *map(str, own)]) for title, own in sections.items() if own)
    usage = f"usage: lightning-ext {name} {command.usage} [options]"
    return "\n\n".join([usage, command.summary, *parts])


def _help(name: str) -> str:
    rest = (
        f"\n\nEvery option:          lightning-ext {name} --help all [--model CLASS]"
        f"\nThe same as YAML:      lightning-ext {name} --print_config"
    )
    return page(name, COMMANDS[name].sections) + (rest if name in TRAINER_COMMANDS else "")
