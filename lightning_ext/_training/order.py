"""Take up a plain loader's epoch in its middle, so that it gives each row once.

A ``DataLoader`` has no state, but its order follows from the random state at two moments: when its
iterator is made, and when it is asked for its first batch. With both, the epoch is drawn again, and
the batches that were trained on are passed over.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_ext._compat.lightning import batch_index, training_loaders
from lightning_ext._compat.loop import start_loaders, watch_epoch_starts
from lightning_ext._utils.errors import InputError
from lightning_ext._utils.state import RandomState

_ADVICE = (
    "Resume from a checkpoint that was saved at the end of an epoch, or start a new fit from these "
    "weights with load_from_checkpoint. To be able to resume anywhere, pass a loader that has a "
    "state_dict, such as torchdata's StatefulDataLoader."
)


class EpochOrder:
    """Notes what the running epoch's order follows from."""

    def __init__(self) -> None:
        self._draws: dict[str, Any] = {}

    def watch(self, trainer: Trainer) -> None:
        """Call it before the fit's loaders are made."""
        watch_epoch_starts(trainer, partial(self._note, trainer))

    def _note(self, trainer: Trainer, moment: str) -> None:
        if plain_loaders(trainer):
            self._draws[moment] = _draws_now(trainer)
            if moment == "first_iterator":
                self._draws.pop("iterator", None)

    def state(self, trainer: Trainer) -> dict[str, Any]:
        """Return this rank's part of a checkpoint."""
        return self._draws | {"generators": _generator_states(trainer), "sizes": _sizes(trainer)}

    def restore_between_epochs(self, state: dict[str, Any], trainer: Trainer) -> None:
        """Have the next epoch draw what it would have. The first one has its iterator already."""
        if "first_batch" not in state and "first_iterator" in state:
            _set_draws(state["first_iterator"], trainer)
            start_loaders(trainer, with_new_workers=True)
            self._draws = {"first_iterator": state["first_iterator"]}
        _set_generators(state["generators"], trainer)

    def replay(self, state: dict[str, Any], trainer: Trainer) -> None:
        """Bring the loaders to the batch after the checkpoint's. No random state changes."""
        device, done = trainer.strategy.root_device, batch_index(trainer) + 1
        now, is_first = RandomState.now(device), "iterator" not in state
        at_iterator = state["first_iterator" if is_first else "iterator"]
        for loader in training_loaders(trainer):
            _check_repeats_its_order(loader, done, partial(_set_draws, at_iterator, trainer))
        _set_draws(at_iterator, trainer)
        batches = start_loaders(trainer, with_new_workers=is_first)
        _set_draws(state["first_batch"], trainer)
        for _ in range(done):  # a for loop over them would start them again
            next(batches)
        now.restore(device)
        self._draws = {k: v for k, v in state.items() if k not in ("generators", "sizes")}


def plain_loaders(trainer: Trainer) -> list[Any]:
    """Return the training loaders that keep no place of their own."""
    return [each for each in training_loaders(trainer) if not hasattr(each, "load_state_dict")]


def check_can_replay(state: dict[str, Any] | None, trainer: Trainer) -> None:
    """Refuse loaders that would give some rows twice. ``state`` is this rank's, if it has one."""
    loaders, sizes = training_loaders(trainer), _sizes(trainer)
    if None in sizes:
        raise _refusal("the training loader is a stream, which would start again")
    if len(plain_loaders(trainer)) < len(loaders):
        raise _refusal("only some of the training loaders have a state_dict")
    if state is None:
        raise _refusal("the number of processes has changed, and with it each one's rows")
    if sizes != state["sizes"]:
        before, now = (" and ".join(map(str, each)) for each in (state["sizes"], sizes))
        raise _refusal(f"the training loader had {before} batches, and now has {now}")


def _check_repeats_its_order(loader: Any, batches: int, reset: Callable[[], None]) -> None:
    if not isinstance(loader, DataLoader):
        return
    orders, sampler = [], loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(2):
        reset()
        orders.append(repr(list(islice(sampler, batches))))
    if orders[0] != orders[1] or not loader.in_order:
        raise _refusal("the training loader does not give the same order again")


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The checkpoint is from the middle of an epoch, but {cause}. So some rows would be "
        f"trained on twice, and others never. {_ADVICE}"
    )


def _sizes(trainer: Trainer) -> list[int | None]:
    """Return each plain loader's number of batches, or ``None`` for a stream."""
    return [
        sized_len(each)
        if isinstance(each, list | tuple | DataLoader)
        and not isinstance(getattr(each, "dataset", None), IterableDataset)
        else None
        for each in plain_loaders(trainer)
    ]


def _generators(trainer: Trainer) -> list[torch.Generator]:
    owners = plain_loaders(trainer)
    for name in ("batch_sampler", "sampler"):
        owners += [getattr(owner, name, None) for owner in owners]
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def _generator_states(trainer: Trainer) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators(trainer)]


def _set_generators(states: list[torch.Tensor], trainer: Trainer) -> None:
    for generator, state in zip(_generators(trainer), states, strict=False):
        generator.set_state(state.cpu())


def _draws_now(trainer: Trainer) -> tuple[Any, ...]:
    return RandomState.now(trainer.strategy.root_device).storable(), _generator_states(trainer)


def _set_draws(draws: tuple[Any, ...], trainer: Trainer) -> None:
    RandomState(*draws[0]).restore(trainer.strategy.root_device)
    _set_generators(draws[1], trainer)
