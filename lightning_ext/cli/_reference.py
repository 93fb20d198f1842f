"""``--help all``: every flag of a command, with those of the classes that are chosen."""

import json
import re
from argparse import SUPPRESS, Action, ArgumentParser

from lightning_ext.cli._flags import Flags, settings_in
from lightning_ext.cli._help import COMMANDS, Option, page

# Lightning's docstrings give the Trainer's own defaults, which are not all the command's.
_STATED_DEFAULT = re.compile(r"\s*Default: (\S+?)\.?(\s.*|$)")
_SENTENCE_END = re.compile(r"(?<=\.)(?<!e\.g\.)(?<!i\.e\.) ")
_DIFFERS_FROM_LIGHTNING = {
    "trainer.logger": "Loggers to add to JSONLogger and TensorBoard. false keeps JSONLogger alone.",
    "trainer.callbacks": "Add one with += CLASS. It replaces the default callback of its class.",
    "trainer.enable_checkpointing": "With false, fit saves neither best.ckpt nor last.ckpt.",
    "trainer.max_steps": "Stop after this many steps, in place of the default number of epochs.",
    "data": "Any LightningDataModule. By default the one that suits the model.",
}


def full_help(command: str, parser: ArgumentParser, arguments: list[str]) -> str:
    """Return the page. Where the short help has an entry, that is used."""
    flags, short = Flags(parser), COMMANDS[command].options
    for name, value, _ in settings_in(arguments):
        flags.follow(name, value)
    if command != "fit":  # the model comes from the checkpoint
        flags.chosen.pop("model", None)
        flags.actions = {n: a for n, a in flags.actions.items() if not n.startswith("model.")}
    # The short help's defaults are those of the default classes.
    is_usual = {
        f"{name}.": cls.__name__ in ("SequenceClassifier", "TextClassificationData")
        for name, cls in flags.chosen.items()
    }
    if "model.encoder" in flags.chosen:  # which the default learning rate depends on
        short.pop("--model.learning_rate", None)
    groups: dict[str, list[Option]] = {"data": [], "model": [], "trainer": [], "": []}
    for name, action in flags.actions.items():
        option, group = _described(name, action, flags), name.partition(".")[0]
        if option.flag in short and is_usual.get(name[: name.rfind(".") + 1], True):
            option = short[option.flag]
        if name != "help" and (name != "output" or command == "predict"):
            groups.get(group, groups[""]).append(option)

    def title(group: str) -> str:
        chosen = f" ({flags.chosen[group].__name__})" if group in flags.chosen else ""
        return (group.capitalize() or "Others") + chosen

    return page(command, {title(group): tuple(own) for group, own in groups.items()}) + (
        "\n\nA class that you choose brings options of its own. To see them too:"
        "\n  lightning-ext fit --model.encoder RNNEncoder --help all"
    )


def _described(name: str, action: Action, flags: Flags) -> Option:
    text = " ".join(re.sub(r":\w+:|[`~]", "", action.help or "").replace("%%", "%").split())
    text, default = _DIFFERS_FROM_LIGHTNING.get(name, text), action.default
    if name.rpartition(".")[0] == "trainer" and name not in _DIFFERS_FROM_LIGHTNING:
        if default is None and (stated := _STATED_DEFAULT.search(text)) and stated[1] != "None":
            default = stated[1].lower()  # what the Trainer makes of None
        text = _SENTENCE_END.split(_STATED_DEFAULT.sub("", text))[0]
    if any(word not in text for word in flags.choices(name)):
        text += f" It takes {', '.join(flags.choices(name))}."
    if isinstance(default, bool | int | float | list | tuple):
        default = json.dumps(default, default=str)
    is_shown = isinstance(default, str) and default != SUPPRESS
    return Option(f"--{name}", "", text, default if is_shown else None)
