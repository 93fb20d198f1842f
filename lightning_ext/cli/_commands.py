"""``fit``, ``validate``, ``test`` and ``predict``, on LightningCLI."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_ext._errors import InputError
from lightning_ext._trainer import is_trial
from lightning_ext.cli._defaults import (
    TRAINER_DEFAULTS,
    default_callbacks,
    default_epochs,
    with_default_loggers,
)
from lightning_ext.cli._predict import PredictionFile
from lightning_ext.cli._restore import DEFAULT_MODEL, data_class, peek, restore_model
from lightning_ext.data import FeatureSequenceData
from lightning_ext.data._base import SequenceData
from lightning_ext.modules import MaskedLossModule
from lightning_ext.modules._restorable import SECTION, read_checkpoint
from lightning_ext.report import write_report
from lightning_ext.writers._folder import run_folder


def run(arguments: list[str]) -> None:
    """Parse the arguments and run their subcommand."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # for --model my.Subclass, as `python -m` would have it
    _Commands(arguments)


class _Commands(LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        self._stored = peek(arguments)
        self._restored: MaskedLossModule | None = None
        super().__init__(
            MaskedLossModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            auto_configure_optimizers=False,  # it needs layers before the data has been seen
            parser_kwargs={
                "prog": "lightning-ext",
                "description": "Train, evaluate and run sequence models.",
                "epilog": "To show a run as one HTML page: lightning-ext report RUN_FOLDER",
            },
            args=arguments,
        )

    @property
    def _settings(self) -> Any:
        return self.config[self.config.subcommand]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        data = {"class_path": data_class(self._stored)}
        parser.set_defaults({"model": DEFAULT_MODEL, "data": data})
        parser.add_argument(
            "--default_callbacks",
            type=bool,
            default=True,
            help="Whether fit adds summaries, the gradient check, early stopping and checkpoints.",
        )
        parser.add_argument(
            "--output", type=str, default="predictions.csv", help="Where predict writes."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        # Hidden for now, or LightningCLI would build whatever classes the checkpoint names.
        self._checkpoint, self._settings.ckpt_path = self._settings.ckpt_path, None

    def before_instantiate_classes(self) -> None:
        settings, command = self._settings, self.config.subcommand
        settings.ckpt_path = self._checkpoint
        self._saved_settings = yaml.safe_load(self.parser.dump(self.config))[command]
        if command != "fit":
            settings.ckpt_path = None  # the Trainer would miss the callbacks of the fit
        if self._checkpoint is not None:
            self._stored = self._stored or read_checkpoint(self._checkpoint)
            self._restored = restore_model(self._stored, settings.model)
            del self._saved_settings["model"]
            settings.model = Namespace(DEFAULT_MODEL)  # a stand-in, without layers
        elif command != "fit":
            raise InputError(f"{command} needs a trained model. Pass --ckpt_path.")

    def after_instantiate_classes(self) -> None:
        if self._restored is not None:
            self.model = self._restored
        data, stored, self._stored = self.datamodule, self._stored, {}
        if state := stored.get(type(data).__qualname__):
            data.load_state_dict(state)
        if isinstance(data, SequenceData):
            # Read now, so that a bad file is refused before any rank starts or any folder is made.
            data.setup(self.config.subcommand)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        command = self.config.subcommand
        options = self.config_init[command].trainer
        given = options.callbacks or []
        callbacks = given if isinstance(given, list) else [given]
        if command == "predict":
            writer = PredictionFile(self._output())
            return super().instantiate_trainer(callbacks=[*callbacks, writer], logger=False)
        if command == "fit":
            if options.max_epochs is None and options.max_steps == -1:
                options.max_epochs = default_epochs(self.datamodule)
            if self._settings.default_callbacks:
                callbacks = callbacks + default_callbacks(
                    callbacks,
                    epochs=options.max_epochs or 0,
                    checkpointing=options.enable_checkpointing is not False,
                )
        resumed = Path(self._checkpoint) if command == "fit" and self._checkpoint else None
        return super().instantiate_trainer(
            callbacks=[*callbacks, _SaveSettings(self._saved_settings)],
            logger=with_default_loggers(options.logger, options.default_root_dir, resumed),
        )

    def _output(self) -> Path:
        output = Path(self._settings.output)
        for name, source in self._saved_settings["data"].get("init_args", {}).items():
            if isinstance(source, str) and os.path.realpath(source) == os.path.realpath(output):
                raise InputError(f"{output} is also --data.{name}. Choose another --output.")
        return output

    def predict(self, **kwargs: Any) -> None:
        kwargs["return_predictions"] = False
        self.trainer.predict(**kwargs)

    def after_fit(self) -> None:
        trainer = self.trainer
        if is_trial(trainer) or not trainer.is_global_zero:
            return
        savers = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]
        path = next((saver.best_model_path for saver in savers if saver.best_model_path), None)
        print()
        if path is not None:
            checkpoint = read_checkpoint(path)
            for name, score in checkpoint[SECTION]["validation_scores"].items():
                print(f"{name + ':':<14}{score:.4f}")
            print(f"{'Checkpoint:':<14}{_short(path)} (epoch {checkpoint['epoch'] + 1})")
        self._print_report()
        if path is not None:
            source = (
                "predict" if isinstance(self.datamodule, FeatureSequenceData) else "predict_file"
            )
            command = f"lightning-ext predict --ckpt_path {shlex.quote(_short(path))}"
            if isinstance(self.datamodule, SequenceData):
                print(f"{'Next:':<14}{command} --data.{source} YOUR_FILE")
            else:
                print(f"{'Next:':<14}{command} --config {_short(run_folder(trainer))}/config.yaml")

    def _print_report(self) -> None:
        if self.trainer.is_global_zero and not is_trial(self.trainer):
            print(f"{'Report:':<14}{_short(write_report(run_folder(self.trainer)))}")

    after_validate = after_test = _print_report


class _SaveSettings(Callback):
    """Writes ``config.yaml`` once the data has been read, so that a refused run leaves nothing."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def _save(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._settings and trainer.is_global_zero and not is_trial(trainer):
            folder = run_folder(trainer)
            folder.mkdir(parents=True, exist_ok=True)
            name = "config_resumed.yaml" if (folder / "config.yaml").exists() else "config.yaml"
            (folder / name).write_text(yaml.safe_dump(self._settings, sort_keys=False), "utf-8")
        self._settings = {}

    on_train_start = on_validation_start = on_test_start = _save


def _short(path: str | Path) -> str:
    if "://" not in str(path) and (full := Path(path).absolute()).is_relative_to(Path.cwd()):
        return str(full.relative_to(Path.cwd()))
    return str(path)
