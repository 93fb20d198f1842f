"""Reading ahead goes unnoticed, and what cannot work is said at the start."""

import copy
import pickle

import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from jsonargparse import ArgumentParser
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_ext import (
    ExactAccumulation,
    GradientFlowCheck,
    InputError,
    MovingAverageSummary,
    Periodic,
    ScalarHistory,
)
from tests.modules.test_exact_training import Stream, flat
from tests.support.models import Regressor, sgd
from tests.support.trainers import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Be aware", "ignore:You're resuming")


def batches(shares=(0.1, 1, 0, 0.5, 0.9, 0.2, 1), first=0):
    """Each batch's inputs start with its number."""
    generator, made = torch.Generator().manual_seed(0), []
    for number, share in enumerate(shares, first):
        x, y = (torch.randn(8, n, generator=generator) for n in (3, 2))
        x[0, 0] = number
        made.append((x, y, torch.rand(8, 2, generator=generator) < share))
    return made


def exact():
    return ExactAccumulation(lambda batch: batch[2].sum())


class Steps:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        x, y, mask = batch
        return ((self(x) - y).square() * mask).sum() / mask.sum()

    def configure_optimizers(self):
        return sgd(0.01)(self.parameters())


class Plain(Steps, LightningModule):
    pass


def joined(made):
    return [tuple(map(torch.cat, zip(*made, strict=True)))]


def weights_after(model, made, callbacks=(), **options):
    quiet_trainer(callbacks=list(callbacks), **options).fit(model, DataLoader(made, None))
    return flat(model.parameters())


class Stateful:
    """Resumes where it stopped. Its state is a list that it goes on changing."""

    def __init__(self, made):
        self.made, self.position, self.resumes = made, [0], False

    def __len__(self):
        return len(self.made)

    def __iter__(self):
        self.position[0], self.resumes = self.position[0] if self.resumes else 0, False
        while self.position[0] < len(self.made):
            self.position[0] += 1
            yield self.made[self.position[0] - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position, self.resumes = state["position"], True


LOADERS = {
    "sized": lambda: DataLoader(batches(), None, shuffle=True),
    "unsized": lambda: DataLoader(Stream(batches()), None),
    "workers": lambda: DataLoader(batches(), None, num_workers=1),
    "stateful": lambda: Stateful(batches()),
    "cycling": lambda: CombinedLoader(
        [Stateful(batches()), Stateful(batches([1] * 3, 50))], "max_size_cycle"
    ),
    "shortest": lambda: CombinedLoader(
        [Stateful(batches()), DataLoader(batches([1] * 9, 50), None)], "min_size"
    ),
}


def first_of(batch):
    return batch if isinstance(batch[0], torch.Tensor) else batch[0]


def numbers_in(value):
    if isinstance(value, list | tuple):
        return [numbers_in(part) for part in value]
    return int(value[0, 0]) if getattr(value, "shape", None) == (8, 3) else None


def recorded_run(way, loader, callbacks=(), ckpt_path=None, **options):
    """Return each call of a hook, with the numbers of the batches that it got."""
    calls = []

    class Recorded(Regressor if way == "base" else Plain):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            calls.append(("transfer", numbers_in(batch)))
            return first_of(batch)

        def loss_counts(self, batch):
            return first_of(batch)[2].sum()

        def validation_step(self, batch, batch_idx):
            pass

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # which makes the loader early
            return sgd(0.0)(self.parameters())

    def note(name):
        return lambda trainer, module, *args: calls.append(
            (name, numbers_in(args), trainer.is_last_batch, trainer.global_step)
        )

    hooks = {name: note(name) for name in vars(Callback) if name.startswith("on_")}
    hooks = {name: hook for name, hook in hooks.items() if "checkpoint" not in name}
    callbacks = [LambdaCallback(**hooks), *callbacks]
    if way == "callback":
        callbacks.append(ExactAccumulation(lambda batch: first_of(batch)[2].sum()))
    model = Recorded()
    torch.manual_seed(0)
    options = {"max_epochs": 2, "accumulate_grad_batches": 3} | options
    trainer = quiet_trainer(callbacks=callbacks, **options)
    trainer.fit(model, loader, DataLoader(batches([1], 90), None), ckpt_path=ckpt_path)
    return calls


@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 5}, {"val_check_interval": 2}])
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("way", ["callback", "base"])
def test_reading_ahead_changes_no_batch_order_or_hook_call(way, loader, options):
    expected = recorded_run("plain", LOADERS[loader](), **options)
    assert recorded_run(way, LOADERS[loader](), **options) == expected


@pytest.mark.parametrize("done", [1, 2, 3, 4])
@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("way", ["callback", "base"])
def test_a_resumed_run_skips_no_batch(way, combined, done):
    def loader():
        parts = [Stateful(batches()), Stateful(batches(first=50))]
        return CombinedLoader(parts, "min_size") if combined else parts[0]

    def save(trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == done:
            trainer.save_checkpoint("model.ckpt")

    def seen(calls):
        return [call for call in calls if call[0] == "transfer" and call[1][0] != 90]

    saver = LambdaCallback(on_train_batch_end=save)
    whole = recorded_run(way, loader(), [saver], max_epochs=1)
    assert (
        seen(recorded_run(way, loader(), ckpt_path="model.ckpt", max_epochs=1))
        == seen(whole)[done:]
    )


class Checkpointed(Plain):
    def training_step(self, batch):
        step = super().training_step
        x = batch[0].clone().requires_grad_()
        return checkpoint(lambda x: step((x, *batch[1:])), x, use_reentrant=True)


class SkipsEmpty(Plain):
    def training_step(self, batch):
        return super().training_step(batch) if batch[2].any() else None


class ByRows(Plain):
    def training_step(self, batch):
        x, y, mask = batch
        return {"loss": (((self(x) - y).square() * mask).sum(1) / mask.sum()).sum()}


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("cls", [Plain, Checkpointed, SkipsEmpty, ByRows])
def test_a_micro_batch_whose_mean_is_nan_adds_nothing(cls):
    made = batches([0, 0.3, 0, 1, 0])
    found = weights_after(
        cls(), made, [exact(), GradientFlowCheck("raise")], accumulate_grad_batches=5
    )
    torch.testing.assert_close(found, weights_after(Plain(), joined(made)))


def test_it_works_with_a_grad_scaler_a_compiled_module_and_the_other_namespace():
    expected, options = weights_after(Plain(), joined(batches())), {"accumulate_grad_batches": 7}
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
    scaled = weights_after(Plain(), batches(), [exact()], plugins=[scaler], **options)
    torch.testing.assert_close(scaled, expected, atol=2e-4, rtol=0)
    compiled = torch.compile(Plain(), backend="aot_eager")
    torch.testing.assert_close(weights_after(compiled, batches(), [exact()], **options), expected)
    other = type("Other", (Steps, pytorch_lightning.LightningModule), {})()
    options |= {"max_epochs": 1, "accelerator": "cpu", "barebones": True}
    pytorch_lightning.Trainer(callbacks=[exact()], **options).fit(
        other, DataLoader(batches(), None)
    )
    torch.testing.assert_close(flat(other.parameters()), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_the_logged_loss_stays_the_users_and_its_average_is_weighed_by_the_count(order):
    class Logs(Plain):
        def training_step(self, batch):
            self.log("mine", loss := super().training_step(batch))
            return loss

    model, history, made = Logs(), ScalarHistory(), batches([0.1, 0, 1, 0.5])
    last, whole = (Plain.training_step(model, b).item() for b in (made[-1], *joined(made)))
    callbacks = [MovingAverageSummary(), exact(), history][::order]
    weights_after(model, made, callbacks, accumulate_grad_batches=4, log_every_n_steps=1)
    assert history.latest("mine") == pytest.approx(last)
    assert history.latest("train/loss_avg") == pytest.approx(whole)
    assert history.latest("train/loss_avg_non_finite") is None
    assert history.latest("train/elements_per_second") > 0


@pytest.mark.parametrize("count", ["labels", "next_token_labels"])
def test_the_presets_count_what_hugging_face_models_do(count):
    class Language(Plain):
        def training_step(self, batch):
            logits, labels = self(batch["x"]), batch["labels"]
            if count == "next_token_labels":
                logits, labels = logits[:, :-1], labels[:, 1:]
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    x, labels = torch.randn(6, 5, 3), torch.randint(2, (6, 5))
    labels[torch.arange(5) > torch.tensor([[0], [4], [1], [3], [0], [2]])] = -100
    made = [{"x": x[i : i + 1], "labels": labels[i : i + 1]} for i in range(6)]
    parser = ArgumentParser()
    parser.add_argument("--callback", type=Callback)
    settings = ["--callback=lightning_ext.ExactAccumulation", f"--callback.count={count}"]
    callback = parser.instantiate_classes(parser.parse_args(settings)).callback
    callback = pickle.loads(pickle.dumps(copy.deepcopy(callback)))
    torch.testing.assert_close(
        weights_after(Language(), made, [callback], accumulate_grad_batches=6),
        weights_after(Language(), [{"x": x, "labels": labels}]),
    )


def test_on_our_own_modules_it_is_not_needed_and_changes_nothing():
    def weights(callbacks):
        torch.manual_seed(0)
        return weights_after(Regressor(), batches(), callbacks, accumulate_grad_batches=3)

    with pytest.warns(UserWarning, match="not needed"):
        assert torch.equal(weights([ExactAccumulation("labels")]), weights([]))


class Manual(Plain):
    automatic_optimization = False


class FetchesItself(Plain):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


class SecondOrder(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class MasksLater(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return *batch[:2], ~batch[2]


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize(
    ("cls", "make", "message"),
    [
        (Manual, lambda: [exact()], "manual optimization"),
        (FetchesItself, lambda: [exact()], "dataloader_iter"),
        (SecondOrder, lambda: [exact()], "LBFGS"),
        (MasksLater, lambda: [exact()], "not in a transfer hook"),
        (Plain, lambda: [exact(), exact()], "two ExactAccumulation"),
        (Plain, lambda: [Periodic(exact(), 2)], "cannot wrap ExactAccumulation"),
        (Plain, lambda: [ExactAccumulation("tokens")], "count is 'tokens'"),
        (Plain, lambda: [ExactAccumulation("labels")], "need a dictionary with labels"),
        (Plain, lambda: [ExactAccumulation(lambda batch: batch[2])], r"shape \(8, 2\).*one number"),
        (Plain, lambda: [ExactAccumulation(lambda batch: np.int64(-1))], "at least 0"),
    ],
)
def test_what_cannot_work_is_refused_before_any_update(cls, make, message):
    model = cls()
    with pytest.raises(InputError, match=message):
        weights_after(model, batches(), make(), accumulate_grad_batches=1 if cls is Manual else 2)
    assert torch.equal(flat(model.parameters()), flat(Plain().parameters()))


def test_only_the_batches_on_the_host_are_read_after_the_first():
    counted = []

    class Moved(Plain):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [part.clone() for part in batch]

    def count(batch):
        counted.append(any(batch[2] is on_host[2] for on_host in made))
        return batch[2].sum()

    made, callback = batches(), ExactAccumulation(count)
    quiet_trainer(callbacks=[callback], accumulate_grad_batches=3).fit(Moved(), Stateful(made))
    assert counted == [True, False] + [True] * 6


def test_a_checkpoint_needs_nothing_of_it():
    saver = ModelCheckpoint(".", "model")
    weights_after(Plain(), batches(), [exact(), saver], enable_checkpointing=True)
    assert list(torch.load("model.ckpt", weights_only=True)["callbacks"]) == [saver.state_key]


class Refills:
    """Writes each batch into one of a few buffers."""

    def __init__(self, made, buffers):
        self.made = made
        self.buffers = [[part.clone() for part in made[0]] for _ in range(buffers)]

    def __len__(self):
        return len(self.made)

    def __iter__(self):
        for index, batch in enumerate(self.made):
            buffer = self.buffers[index % len(self.buffers)]
            yield [own.copy_(part) for own, part in zip(buffer, batch, strict=True)]


@pytest.mark.parametrize("buffers", [1, 2])
@pytest.mark.parametrize("cls", [Plain, Regressor])
def test_a_loader_that_refills_its_buffers_trains_alike(cls, buffers):
    found = []
    for loader in (Refills(batches(), buffers), Stateful(batches())):
        torch.manual_seed(0)
        model, callbacks = cls(), [exact()] * (cls is Plain)
        quiet_trainer(callbacks=callbacks, accumulate_grad_batches=3).fit(model, loader)
        found.append(flat(model.parameters()))
    assert torch.equal(*found)


def test_a_run_that_reloads_its_loader_resumes_from_an_epochs_last_step():
    options = {
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "reload_dataloaders_every_n_epochs": 1,
    }
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    made = batches([0, 0.3, 1, 0.1])
    whole = weights_after(Plain(), made, [exact(), saver], enable_checkpointing=True, **options)
    trainer = quiet_trainer(callbacks=[exact()], **options)
    trainer.fit(resumed := Plain(), DataLoader(made, None), ckpt_path="step=2.ckpt")
    assert torch.equal(flat(resumed.parameters()), whole)
