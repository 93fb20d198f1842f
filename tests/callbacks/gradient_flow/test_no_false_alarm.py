"""Healthy training gives no finding, and the very same weights as without the check."""

import copy

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from torch.utils.checkpoint import checkpoint

from lightning_ext.callbacks.gradient_flow import GradientFlowCheck
from tests.callbacks.gradient_flow.models import BODIES, Net, batches, fit, make_body
from tests.support.trainers import quiet_trainer


def assert_healthy(build, steps=30, options=dict, data=None):
    def seeded():
        torch.manual_seed(0)
        return build()

    data = data or batches(steps)
    watched = seeded()
    findings = fit(watched, data=data, check=GradientFlowCheck(every_n_steps=7), **options())
    assert [finding.message for finding in findings] == []
    plain = seeded()
    quiet_trainer(**options()).fit(plain, torch.utils.data.DataLoader(data, batch_size=None))
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


def scheduled(factor, interval, kind=SGD):
    def configure(model):
        optimizer = kind(model.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": LambdaLR(optimizer, factor), "interval": interval}]

    return configure


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_plain_training(body, precision):
    if (body, precision) == ("lstm", "bf16-mixed"):
        precision = "32-true"  # oneDNN has it on some processors only
    assert_healthy(lambda: Net(body), steps=8, options=lambda: {"precision": precision})


@pytest.mark.parametrize("body", BODIES)
def test_frozen_layers(body):
    def build():
        model = Net(body)
        model.body.requires_grad_(False).eval()  # which puts a transformer on its fused path
        return model

    assert_healthy(build)


@pytest.mark.parametrize("sparse", [False, True])
def test_padding_rows_and_sparse_embeddings(sparse):
    def build():
        model = Net(optimizer=lambda m: SGD(m.parameters(), lr=0.1))
        model.body = nn.Embedding(5000, 8, padding_idx=0, sparse=sparse)
        return model

    data = [((x[..., 0] * 2).long().abs(), y) for x, y in batches(30)]
    assert_healthy(build, data=data)


def test_tied_weights():
    def build():
        model = Net()
        model.body[2].weight = model.body[0].weight
        return model

    assert_healthy(build)


@pytest.mark.parametrize("optimizer", [SGD, Adam])
def test_a_bias_before_batch_norm(optimizer):
    def build():
        model = Net(optimizer=lambda m: optimizer(m.parameters(), lr=0.01))
        model.body = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
        return model

    assert_healthy(build)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(8, 2)), nn.Parameter(torch.zeros(2, 8))

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


WARM_UPS = {
    "none": None,
    "by steps": scheduled(lambda step: step / 1e6, "step"),
    "by epochs": scheduled(lambda epoch: epoch / 5, "epoch", Adam),
}


@pytest.mark.parametrize("warm_up", WARM_UPS)
def test_zero_initialised_layers_and_lora_with_warm_up_from_zero(warm_up):
    def build():
        model = Net(optimizer=WARM_UPS[warm_up])
        model.neck = nn.Sequential(nn.ReLU(), LoRA())
        nn.init.zeros_(model.head.weight)
        return model

    assert_healthy(build, options=lambda: {"max_epochs": 2})


def test_warm_up_by_hand():
    class Warms(Net):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * self.current_epoch

    assert_healthy(Warms, options=lambda: {"max_epochs": 2})


def test_decay_to_zero():
    def cosine(model):
        optimizer = SGD(model.parameters(), lr=1e-4)
        return [optimizer], [{"scheduler": CosineAnnealingLR(optimizer, 60), "interval": "step"}]

    assert_healthy(lambda: Net(optimizer=cosine), steps=2, options=lambda: {"max_epochs": 30})


def test_vanishing_and_exploding_gradients():
    def build(gain, depth=12):
        model = Net(neck=lambda x: x * gain, optimizer=lambda m: SGD(m.parameters(), lr=0.01))
        model.body = nn.Sequential(
            *(m for _ in range(depth) for m in (nn.Linear(8, 8), nn.Sigmoid()))
        )
        return model

    assert_healthy(lambda: build(1.0))
    assert_healthy(lambda: build(1.0, depth=60), steps=8)  # underflows to exactly zero
    assert_healthy(lambda: build(1e12), options=lambda: {"gradient_clip_val": 1.0})


class GAN(Net):
    def __init__(self, toggles):
        super().__init__()
        self.automatic_optimization, self.toggles = False, toggles

    def training_step(self, batch, batch_idx):
        generator, critic = self.optimizers()
        real = batch[0]
        fake = self.body(torch.randn_like(real))
        mixed = ((real + fake) / 2).detach().requires_grad_()
        [slope] = torch.autograd.grad(self.head(mixed).sum(), mixed, create_graph=True)
        loss = F.softplus(self.head(fake.detach()) - self.head(real)).mean()
        self.update(critic, lambda: loss + slope.square().mean())
        if batch_idx % 6 == 5:
            self.update(generator, lambda: -self.head(fake).mean())

    def update(self, optimizer, loss):
        if self.toggles:
            self.toggle_optimizer(optimizer)
        self.manual_backward(loss())
        optimizer.step()
        optimizer.zero_grad()
        if self.toggles:
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return Adam(self.body.parameters()), Adam(self.head.parameters())


@pytest.mark.parametrize("toggles", [False, True])
def test_a_gan_whose_generator_steps_less_often(toggles):
    assert_healthy(lambda: GAN(toggles))


@pytest.mark.parametrize("plain_calls", [False, True])
def test_long_manual_accumulation(plain_calls):
    class Accumulates(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            loss.backward() if plain_calls else self.manual_backward(loss)
            if batch_idx % 32 == 31:
                optimizer = self.optimizers(use_pl_optimizer=not plain_calls)
                optimizer.step()
                optimizer.zero_grad()

    def build():
        model = Accumulates()
        model.automatic_optimization = False
        return model

    assert_healthy(build, steps=45)


class Distils(Net):
    def __init__(self, stop, in_optimizer):
        super().__init__(optimizer=None if in_optimizer else lambda m: Adam(m.body.parameters()))
        del self.head
        self.teacher, self.stop = make_body("transformer").eval(), stop

    def training_step(self, batch, batch_idx):
        x, _ = batch
        if self.stop == "detach":
            return F.mse_loss(self.body(x), self.teacher(x).detach())
        with torch.no_grad():
            target = self.teacher(x).softmax(-1)
        return -(target * self.body(x).log_softmax(-1)).sum(-1).mean()


@pytest.mark.parametrize("in_optimizer", [False, True])
@pytest.mark.parametrize("stop", ["detach", "no_grad"])
def test_a_stop_gradient_teacher(stop, in_optimizer):
    assert_healthy(lambda: Distils(stop, in_optimizer))


def test_an_average_of_the_weights_that_only_validation_uses():
    class Averages(Net):
        def __init__(self):
            super().__init__()
            self.average = copy.deepcopy(self.head)
            self.kept_out_of_checkpoints = [nn.Linear(2, 2)]

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            for mean, now in zip(self.average.parameters(), self.head.parameters(), strict=True):
                mean.lerp_(now, 0.1)

    assert_healthy(Averages)


@pytest.mark.parametrize("empty", [range(1), range(25), range(6, 30), range(30)], ids=str)
@pytest.mark.parametrize("gives", ["zero", "nan", "none"])
def test_all_masked_batches(empty, gives):
    class Masks(Net):
        def training_step(self, batch, batch_idx):
            x, y = batch
            if batch_idx in empty and gives == "none" and len(empty) < 30:
                return None
            y = torch.full_like(y, -100) if batch_idx in empty else y
            return F.cross_entropy(self(x), y, reduction="mean" if gives == "nan" else "sum")

    assert_healthy(Masks)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    class Checkpointed(Net):
        def features(self, x):
            return checkpoint(self.body, x.clone().requires_grad_(), use_reentrant=reentrant)

    assert_healthy(lambda: Checkpointed("transformer"))


@pytest.mark.parametrize("steps", [8, 45])
@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skipping_steps(fused, steps):
    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**45, growth_interval=2)
        return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}

    assert_healthy(
        lambda: Net(optimizer=lambda m: AdamW(m.parameters(), fused=fused)), steps, options
    )


def test_heads_that_take_turns():
    class Tasks(Net):
        def __init__(self):
            super().__init__()
            self.head = nn.ModuleList(nn.Linear(8, 3) for _ in range(3))

        def forward(self, x):
            return self.head[self.global_step // 8 % 3](self.features(x)).mean(1)

    assert_healthy(Tasks, steps=50)


def test_lbfgs_and_lazy_layers():
    assert_healthy(lambda: Net(optimizer=lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 3)), 8)

    def lazy():
        model = Net()
        model.head = nn.LazyLinear(3)
        return model

    assert_healthy(lazy, steps=8)


def test_operations_that_are_awkward_to_watch():
    def awkward(x):
        x = x + (x.round() - x).detach()
        x = torch.fft.ifft(torch.fft.fft(x)).real
        x = torch.vmap(torch.sin)(x)
        scores = x.masked_fill(torch.arange(8) > 5, -torch.inf).softmax(-1)
        return scores + F.l1_loss(x, torch.zeros_like(x), weight=torch.rand_like(x))

    assert_healthy(lambda: Net(neck=awkward), steps=8)


class Bert(Net):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=20, num_hidden_layers=2, **sizes)
        self.body = transformers.BertModel(config)

    def features(self, x):
        ids = (x[..., 0] * 3).long().abs()
        return self.neck(self.body(ids, attention_mask=ids != 0).last_hidden_state)


def test_a_hugging_face_encoder_whose_pooler_is_unused():
    assert_healthy(Bert)
    model = Bert()
    assert fit(model, steps=22, check=GradientFlowCheck(trace="never")) == []
    assert model.body.pooler.dense.weight.grad is None


def test_the_pooler_of_an_encoder_that_is_otherwise_frozen():
    model = Bert()
    model.body.requires_grad_(False).pooler.requires_grad_()
    assert fit(model, steps=22) == []


@pytest.mark.parametrize("how", ["masked", "not called", "discarded"])
def test_a_head_whose_task_is_rare(how):
    class TwoTasks(Net):
        def __init__(self):
            super().__init__()
            self.rare = nn.Linear(8, 1)

        def training_step(self, batch, batch_idx):
            x, y = batch
            loss, is_labelled = super().training_step(batch, batch_idx), y > 5
            output = None if how == "not called" else self.rare(x)
            if how == "masked" or is_labelled.any():
                loss = loss + (output.square().mean((1, 2)) * is_labelled).sum()
            return loss

    assert fit(TwoTasks(), steps=8) == []


def test_a_cut_after_a_hugging_face_encoder_is_still_one_finding():
    model = Bert()
    model.neck.function = lambda x: x.detach()
    [finding] = fit(model)
    assert finding.operation == "detach"
