import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision

from lightning_ext.callbacks.gradient_flow import GradientFlowCheck, _picture
from tests.callbacks.gradient_flow.models import Net, fit
from tests.support.backends import make_logger, read_back


class Reference(Callback):
    def on_before_optimizer_step(self, trainer, model, optimizer):
        if trainer.global_step == 2:
            self.gradient = torch.cat([p.grad.flatten() for p in model.head.parameters()]).double()


@pytest.mark.parametrize("backend", ["json", "tensorboard"])
def test_findings_the_table_and_the_picture_reach_the_loggers(backend, tmp_path):
    logger = make_logger(backend, tmp_path)
    [finding] = fit(Net(neck=lambda x: x.detach()), logger=logger)
    logged = read_back(logger)
    assert logged.texts == {"gradient_flow/findings": [(4, finding.message)]}
    assert list(logged.tables) == ["gradient_flow/layers"]
    assert list(logged.images) == ["gradient_flow/picture"]


@pytest.mark.parametrize("scaled", [False, True])
def test_the_table_holds_the_true_gradient_sizes(scaled, tmp_path):
    logger, reference = make_logger("json", tmp_path), Reference()
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    plugins = MixedPrecision("16-mixed", "cpu", scaler) if scaled else None
    fit(Net(), callbacks=[reference], logger=logger, plugins=plugins, accumulate_grad_batches=2)
    [(first_step, _), (step, table)] = read_back(logger).tables["gradient_flow/layers"]
    assert first_step == 0
    assert (step, table.columns) == (2, ["layer", "gradient_rms", "gradient_max"])
    assert [row[0] for row in table.rows] == ["body.0", "body.2", "head"]
    gradient = reference.gradient
    expected = [gradient.square().mean().sqrt().item(), gradient.abs().max().item()]
    assert table.rows[-1][1:] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("period", "steps"), [(8, [7, 15, 19]), (None, [])])
def test_pictures_are_drawn_by_their_own_period_and_at_the_end(period, steps, tmp_path):
    logger = make_logger("json", tmp_path)
    check = GradientFlowCheck(every_n_steps=4, picture_every_n_steps=period)
    fit(Net(), steps=21, check=check, logger=logger)
    assert [step for step, _ in read_back(logger).images.get("gradient_flow/picture", [])] == steps


@pytest.mark.parametrize("sizes", [[None], [0.0], [math.nan, math.inf, 1e-40, 1e38], [1.0] * 500])
def test_any_gradients_can_be_drawn_in_a_picture_of_bounded_size(sizes):
    profile = _picture.Profile(3, [(f"$x_{i}" * 20, size, size) for i, size in enumerate(sizes)])
    figure = _picture.draw(profile, profile._replace(step=0))
    figure.savefig("picture.png")
    assert max(figure.get_size_inches()) < 10
    assert len(figure.axes[0].get_yticklabels()) <= 40
