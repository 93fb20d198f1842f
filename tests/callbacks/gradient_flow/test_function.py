import copy
import random
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_ext._utils.errors import InputError
from lightning_ext.callbacks.gradient_flow import check_gradient_flow
from tests.callbacks.gradient_flow.models import BODIES, Net, batches, blamed_line, names


def cast(x):
    return x.long().float()  # here


@pytest.mark.parametrize("body", BODIES)
def test_it_gives_the_callbacks_findings(body):
    [batch] = batches(1)
    assert check_gradient_flow(Net(body), batch) == []
    model = Net(body, neck=cast)
    [finding] = check_gradient_flow(model, batch)
    assert finding.parameters == names(model, "body")
    assert (finding.file, finding.line) == blamed_line(cast)
    assert check_gradient_flow(model, batch, exclude=["body"]) == []


def test_it_checks_the_modules_own_optimizer():
    model = Net(optimizer=lambda m: torch.optim.SGD(m.parameters(), lr=0))
    assert [f.kind for f in check_gradient_flow(model, batches(1)[0])] == ["not_updating"]


@pytest.mark.parametrize("compiled", [False, True])
def test_it_changes_nothing_and_prints_nothing(compiled, capfd, recwarn):
    class Busy(Net):
        def training_step(self, batch, batch_idx):
            batch[0].add_(random.random())
            loss = super().training_step(batch, batch_idx)
            self.log("loss", loss)
            return loss

        def configure_callbacks(self):
            return ModelCheckpoint(every_n_train_steps=1)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val/loss"}

    model, [batch] = Busy("transformer"), batches(1)
    model.neck = nn.BatchNorm1d(4)
    given = torch.compile(model, backend="eager") if compiled else model
    before = copy.deepcopy((model.state_dict(), batch, torch.get_rng_state()))
    python_state = random.getstate()
    with torch.no_grad():
        assert check_gradient_flow(given, batch) == []
    after = (model.state_dict(), batch, torch.get_rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert random.getstate() == python_state
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not list(Path().iterdir())
    assert (capfd.readouterr(), recwarn.list) == (("", ""), [])


def test_a_plain_module_keeps_its_names_and_its_lists():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = [nn.Linear(2, 2)], nn.Linear(2, 1)
            self.spare = nn.Parameter(torch.ones(1))

        def forward(self, x):
            return self.head(self.layers[0](x))

    findings = check_gradient_flow(Plain(), torch.ones(3, 2), loss_fn=lambda m, x: m(x).exp().sum())
    assert {f.kind: f.parameters for f in findings} == {
        "unregistered_layer": ["layers[0].weight", "layers[0].bias"],
        "no_gradient": ["spare"],
    }


def test_a_loss_without_a_graph_is_a_finding_and_other_errors_are_raised():
    layer, x = nn.Linear(2, 2), torch.ones(3, 2)
    [finding] = check_gradient_flow(layer, x, loss_fn=lambda m, x: cast(m(x)).sum())
    assert (finding.file, finding.line) == blamed_line(cast)
    with pytest.raises(RuntimeError, match="shapes"):
        check_gradient_flow(layer, x.T, loss_fn=lambda m, x: m(x).sum())


def test_a_batch_that_shows_nothing_does_not_pass_in_silence():
    with pytest.warns(UserWarning, match="nothing to check"):
        check_gradient_flow(nn.Linear(2, 2), torch.ones(2), loss_fn=lambda m, x: m(x).sum() * 0)


def test_bad_input_says_what_to_do():
    with pytest.raises(InputError, match="loss_fn="):
        check_gradient_flow(nn.Linear(2, 2), torch.ones(2))
    model = Net()
    model.kept = model.head.weight * 2
    with pytest.raises(InputError, match="cannot be copied"):
        check_gradient_flow(model, batches(1)[0])
