from collections import defaultdict

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_ext import MovingAverageSummary, Periodic
from lightning_ext._utils.errors import InputError
from tests.callbacks.toys import Regressor, fit, rows


def spy():
    seen = defaultdict(list)

    def hook(name):
        return lambda t, *_, **__: seen[name].append((t.current_epoch, t.global_step))

    names = "on_train_batch_start", "on_before_optimizer_step", "on_train_epoch_start"
    names += "on_validation_epoch_end", "on_train_start", "teardown"
    return seen, LambdaCallback(**{name: hook(name) for name in names})


def test_a_step_period_thins_batch_hooks_and_keeps_a_steps_batches_together():
    seen, callback = spy()
    fit(Regressor(), [Periodic(callback, 2)], max_epochs=2, accumulate_grad_batches=2)
    assert [step for _, step in seen["on_train_batch_start"]] == [1, 1, 3, 3, 5, 5]
    assert [step for _, step in seen["on_before_optimizer_step"]] == [1, 3, 5]
    assert [len(seen[h]) for h in ("on_train_epoch_start", "on_train_start", "teardown")] == [
        2,
        1,
        1,
    ]


def test_an_epoch_period_thins_epoch_hooks_during_a_fit_only():
    (seen, callback), model = spy(), Regressor()
    fit(model, [Periodic(callback, every_n_epochs=2)], rows(1), val=rows(1), max_epochs=4)
    model.trainer.validate(model, rows(1), verbose=False)
    assert [epoch for epoch, _ in seen["on_train_epoch_start"]] == [1, 3]
    assert [epoch for epoch, _ in seen["on_validation_epoch_end"]] == [1, 3, 4]
    assert len(seen["on_train_batch_start"]) == 4


def test_wrapped_callbacks_can_log_and_can_be_alike():
    class Logs(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            self.log("mine", 7.0)

    callbacks = [Periodic(Logs(), every_n_epochs=2) for _ in range(2)]
    assert fit(Regressor(), callbacks, rows(1), max_epochs=2).scalars["mine"] == {1: 7}


def test_state_is_saved_under_the_wrapped_callbacks_key():
    inner = MovingAverageSummary()
    wrapper = Periodic(inner, 2)
    fit(Regressor(), [wrapper])
    assert (wrapper.state_key, wrapper.state_dict()) == (inner.state_key, inner.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Callback(),), "no period"),
        ((Callback, 2), "must be an instance"),
        ((ModelCheckpoint(), 2), "cannot wrap ModelCheckpoint"),
        ((Callback(), 0), "every_n_steps is 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Periodic(*arguments)
