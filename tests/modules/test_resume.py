"""A resumed run is the unbroken run, wherever its checkpoint was saved, or it says why not."""

import random
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateFinder,
)
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_ext import (
    ExactAccumulation,
    InputError,
    MaskedLossModule,
    SequenceClassifier,
    TextClassificationData,
)
from lightning_ext.losses import MaskedHuberLoss, MaskedMSELoss
from tests.support.models import labelled_texts, sgd
from tests.support.trainers import quiet_trainer, run_on_ranks

DIFFERS = "will differ from an uninterrupted one"
HOOKS = (
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_end",
    "on_train_epoch_end",
)


class SavesAtEachHook(Callback):
    """Notes each call, and saves a checkpoint named for its place in that list."""

    def __init__(self, saving):
        self.calls, self.saving = [], saving
        for hook in HOOKS:
            setattr(self, hook, partial(self.note, hook))

    def note(self, hook, trainer, *_):
        if trainer.sanity_checking:
            return
        axis = trainer.fit_loop.epoch_loop._batches_that_stepped
        self.calls.append((hook, trainer.current_epoch, trainer.global_step, axis))
        if self.saving:
            trainer.save_checkpoint(f"{len(self.calls)}.ckpt")


class Batches:
    """A resumable loader."""

    def __init__(self, batches):
        self.batches, self.done, self.first = batches, 0, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        first, self.first = self.first, 0
        for self.done, batch in enumerate(self.batches[first:], first + 1):  # noqa: B020
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.first = state["done"] % len(self)


def regression_batches(named=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(5, 4, width, generator=generator) for width in (3, 2))
    y = y.where(y < 0.5, torch.nan)
    return [(a, {"a": b[:, 0], "b": b[:, 1]} if named else b) for a, b in zip(x, y, strict=True)]


def noisy(net, x):
    return net(x + 0.1 * random.random() + 0.1 * np.random.rand())


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))


class Noisy(MaskedLossModule):
    def __init__(self, **kwargs):
        super().__init__(**{"loss": MaskedMSELoss()} | kwargs)
        self.net = network()

    def forward(self, x):
        output = noisy(self.net, x)
        return (
            output
            if isinstance(self.loss, MaskedMSELoss)
            else {"a": output[:, 0], "b": output[:, 1]}
        )


class LearnedWeights(Noisy):
    def objective_terms(self, output, target, mask):
        weights = self.net[1].weight[:2].sigmoid().expand_as(target)
        return self.loss.terms(output, target, weights=weights)


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, batch_idx):
        return (
            (noisy(self.net, batch[0]) - batch[1].nan_to_num())[batch[1].isfinite()].pow(2).mean()
        )

    def validation_step(self, batch, batch_idx):
        self.log("score", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}


class EveryOtherEpoch(Plain):
    def configure_optimizers(self):
        config = super().configure_optimizers()
        scheduler = {"scheduler": config["lr_scheduler"], "monitor": "score", "frequency": 2}
        return [config["optimizer"]], [scheduler]


class FollowsTraining(Plain):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("trained", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return super().configure_optimizers() | {"monitor": "trained"}


def exact(cls, **options):
    callbacks = [ExactAccumulation(lambda batch: batch[1].isfinite().sum())]
    return *regression(cls), {"callbacks": callbacks, **options}


def texts(**options):
    data = TextClassificationData(labelled_texts(44), batch_size=8, **options)
    return SequenceClassifier(embedding_dim=4), [data]


def regression(cls=Noisy, named=False, **options):
    if named:
        options["loss"] = {"a": MaskedMSELoss(), "b": MaskedHuberLoss()}
    return cls(**options), [Batches(regression_batches(named, seed)) for seed in (0, 1)]


def plateau():
    return partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9)


def scaler():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))


WINDOWS = {"accumulate_grad_batches": 3, "val_check_interval": 2}
RUNS = {
    "texts": lambda: (*texts(), {"num_sanity_val_steps": 2}),
    "texts in windows": lambda: (*texts(), WINDOWS),
    "workers": lambda: (*texts(num_workers=1), {"limit_train_batches": 2}),
    "max_steps": lambda: (*texts(), {"max_epochs": None, "max_steps": 12}),
    "reloading": lambda: (*texts(), {"reload_dataloaders_every_n_epochs": 1}),
    "a schedule of windows": lambda: (
        *texts(),
        {"callbacks": [GradientAccumulationScheduler({0: 2, 1: 3})]},
    ),
    "several losses": lambda: (*regression(named=True), WINDOWS),
    "learned weights": lambda: (*regression(LearnedWeights), WINDOWS),
    "a scaler": lambda: (*regression(optimizer=sgd(0.01)), WINDOWS | {"plugins": [scaler()]}),
    "a plateau": lambda: (
        *regression(lr_scheduler=plateau()),
        {"callbacks": [EarlyStopping("val/loss", patience=9)]},
    ),
    "a shuffled DataLoader": lambda: (*shuffled()[:2], {"accumulate_grad_batches": 2}),
    "its own generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "its workers": lambda: (*shuffled(num_workers=1)[:2], {"limit_train_batches": 3}),
    "a plain module": partial(exact, Plain, accumulate_grad_batches=3, max_epochs=3),
    "a frequency": partial(exact, EveryOtherEpoch, check_val_every_n_epoch=2, max_epochs=5),
}


def fit(run, checkpoint=None, **changed):
    """Return the final weights and the hooks that were called."""
    seed_everything(0 if checkpoint is None else 1)
    model, data, options = run()
    options = {"max_epochs": 2} | options | changed
    hooks = SavesAtEachHook(saving=checkpoint is None)
    options["callbacks"] = [*options.get("callbacks", []), hooks]
    trainer = quiet_trainer(**options)
    trainer.fit(model, *data, ckpt_path=checkpoint)
    if checkpoint is None:
        trainer.save_checkpoint("end.ckpt")
    return {k: v for k, v in model.state_dict().items() if torch.is_tensor(v)}, hooks.calls


@pytest.mark.filterwarnings(f"error:.*{DIFFERS}")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_any_hook_as_if_unbroken(name):
    weights, calls = fit(RUNS[name])
    for done, (hook, _, step, _) in enumerate(calls, 1):
        if step == calls[-1][2] and name == "max_steps":
            break  # Lightning starts no run that has reached its limit
        resumed, later_calls = fit(RUNS[name], f"{done}.ckpt")
        again = hook.endswith("_start")
        assert later_calls == calls[done - again :], hook
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0, msg=f"{done}: {hook}")


@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_epochs": None, "max_steps": 4}])
def test_a_run_that_max_steps_cut_short_takes_up_its_epoch(limits):
    def run():
        return *regression(), {"accumulate_grad_batches": 3}

    weights, _ = fit(run, **limits)
    fit(run, max_steps=1)
    torch.testing.assert_close(fit(run, "end.ckpt", **limits)[0], weights, rtol=0, atol=0)


def test_a_scheduler_gets_the_epochs_training_loss_or_the_warning_names_it():
    run = partial(exact, FollowsTraining, max_epochs=3)
    weights, calls = fit(run)
    done = [hook for hook, *_ in calls].index("on_validation_end") + 1
    torch.testing.assert_close(fit(run, f"{done}.ckpt")[0], weights, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="this epoch's trained leaves out"):
        fit(run, "3.ckpt")


def shuffled(**options):
    x, y = (torch.cat(parts) for parts in zip(*regression_batches(), strict=True))
    return Noisy(), [DataLoader(TensorDataset(x, y), 4, shuffle=True, **options)], {}


class NotesRows(Noisy):
    seen = []  # noqa: RUF012

    def forward(self, x):
        self.seen += x[:, 0].tolist()
        return super().forward(x)


class WithOwnRandomness:
    def __init__(self):
        self.random = random.Random(0)

    def __len__(self):
        return 20

    def __iter__(self):
        return iter(self.random.sample(range(20), 20))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(regression_batches())


def numbered(**options):
    rows = TensorDataset(torch.arange(20.0)[:, None].expand(20, 3), torch.zeros(20, 2))
    return NotesRows(), [DataLoader(rows, **{"batch_size": 4} | options)], {}


@pytest.mark.filterwarnings(f"ignore:.*{DIFFERS}.*persistent", "error:You're resuming")
@pytest.mark.parametrize("steps", [2, 7])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_loader_gives_each_row_once_however_often_it_is_resumed(workers, steps):
    run = partial(numbered, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
    NotesRows.seen.clear()
    fit(run, max_steps=steps)
    for more in (steps + 1, -1):
        model, data, _ = run()
        trainer = quiet_trainer(max_epochs=2, max_steps=more)
        trainer.fit(model, *data, ckpt_path="end.ckpt")
        trainer.save_checkpoint("end.ckpt")
    first, second = NotesRows.seen[:20], NotesRows.seen[20:]
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


@pytest.mark.parametrize(
    ("run", "resumed", "cause"),
    [
        (lambda: (Noisy(), [DataLoader(Stream(), None)], {}), None, "is a stream"),
        (lambda: numbered(sampler=WithOwnRandomness()), None, "not give the same order again"),
        (numbered, partial(numbered, batch_size=2), "had 5 batches, and now has 10"),
    ],
)
def test_a_loader_that_would_repeat_rows_resumes_only_between_epochs(run, resumed, cause):
    _, calls = fit(run)
    with pytest.raises(InputError, match=f"{cause}.*StatefulDataLoader"):
        fit(resumed or run, "3.ckpt")
    done = [hook for hook, *_ in calls].index("on_train_epoch_end") + 1
    assert fit(resumed or run, f"{done}.ckpt")[1][-1][:2] == ("on_train_epoch_end", 1)


@pytest.mark.parametrize("cls", [Noisy, Plain])
@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"accumulate_grad_batches": 2, "limit_val_batches": 0}, "last step"),
        ({}, "validation"),
        ({"limit_val_batches": 0}, None),
    ],
)
def test_a_stream_that_ends_before_its_length_loses_nothing_or_is_refused(cls, options, lost):
    class Overstated(Stream):
        def __len__(self):
            return 20

    loaders = DataLoader(Overstated(), None), DataLoader(Stream(), None)
    callbacks = [ExactAccumulation(lambda batch: 1)] if cls is Plain else []
    model, trainer = cls(), quiet_trainer(callbacks=callbacks, **options)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(InputError, match=f"gave 5 .* is 20.*{lost}") if lost else nullcontext():
        trainer.fit(model, *loaders)
        assert trainer.global_step == 5


@pytest.mark.parametrize(
    ("run", "changed", "lost"),
    [
        (partial(shuffled, num_workers=1, persistent_workers=True), {}, "persistent workers"),
        (RUNS["texts"], {"limit_train_batches": 4}, "had 5 batches, and now has 4"),
        (RUNS["texts in windows"], {"accumulate_grad_batches": 4}, "was 3; its first step lacks"),
    ],
)
def test_what_cannot_be_restored_is_said(run, changed, lost):
    fit(run)
    with pytest.warns(UserWarning, match=f"{DIFFERS}.*{lost}"):
        fit(run, "3.ckpt", **changed)


def test_a_checkpoint_from_inside_a_step_or_without_a_random_state_says_so():
    class SavesInStep(Callback):
        def on_after_backward(self, trainer, pl_module):
            trainer.save_checkpoint("step.ckpt")

    fit(RUNS["texts"], callbacks=[SavesInStep()])
    with pytest.warns(UserWarning, match="in the middle of a step"):
        fit(RUNS["texts"], "step.ckpt")
    older = torch.load("3.ckpt")
    del older["lightning_ext_resume"]
    torch.save(older, "3.ckpt")
    with pytest.warns(UserWarning, match="holds no random state"):
        fit(RUNS["texts"], "3.ckpt")


def test_weights_alone_are_saved_without_gradients():
    trainer, (model, data) = quiet_trainer(), regression()
    trainer.fit(model, *data)
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert "lightning_ext_resume" not in torch.load("weights.ckpt")


def test_the_tuners_restoring_is_no_resume():
    model, data, _ = shuffled(generator=torch.Generator())
    model.learning_rate = 0.1
    trainer = quiet_trainer(callbacks=[LearningRateFinder(num_training_steps=15)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{DIFFERS}")
        trainer.fit(model, *data)
    assert trainer.global_step == 5


def portable_run():
    """Without what differs between machines: dropout's numbers, and Adam on a cancelled bias."""
    model, data = regression(named=True, optimizer=sgd())
    model.net[2].p = 0.0
    return model, data, WINDOWS


def test_the_sample_of_an_open_window_resumes_to_its_weights():
    folder = Path(__file__).parent / "fixtures" / "open_window_1"
    weights, _ = fit(portable_run, folder / "saved.ckpt")
    torch.testing.assert_close(weights, torch.load(folder / "final.pt"), rtol=0, atol=1e-4)


def on_two_ranks():
    def run():
        _, data = texts()
        model = SequenceClassifier(embedding_dim=4, optimizer=sgd())
        return model, data, {"accumulate_grad_batches": 2, "devices": 2, "strategy": "ddp"}

    weights, calls = fit(run)
    return weights, [fit(run, f"{done}.ckpt")[0] for done in range(1, len(calls))]


def test_each_rank_gets_its_own_random_state_back_and_one_process_says_that_it_cannot(tmp_path):
    for weights, resumed in run_on_ranks(on_two_ranks, 2, tmp_path):
        for each in resumed:
            torch.testing.assert_close(each, weights, rtol=0, atol=1e-6)
    with pytest.warns(UserWarning, match="that of 2 processes"):
        fit(
            lambda: (SequenceClassifier(embedding_dim=4, optimizer=sgd()), texts()[1], {}), "2.ckpt"
        )
