import copy
import errno
import gc
import io
import math
import pickle
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger, Logger
from matplotlib.figure import Figure
from PIL import Image

from lightning_ext._utils.errors import InputError
from lightning_ext.writers import JSONLogger, LoggerAdapter, writer_for
from lightning_ext.writers._files import run_folder
from lightning_ext.writers._pictures import to_png
from tests.support.backends import BACKENDS, make_logger, read_back
from tests.support.devices import host_reads
from tests.support.trainers import quiet_trainer, run_on_ranks


class ListLogger(Logger):
    name, version = "list", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        pass


def write_everything(writer):
    writer.scalar("number", 1.5)
    writer.histogram("values", torch.arange(10.0))
    writer.image("picture", torch.zeros(3, 4, 4))
    writer.text("note", "hello")
    writer.table("table", ["a"], [[1]])


class Writes(BoringModel):
    def on_train_batch_end(self, *_):
        write_everything(writer_for(self.trainer))


def fit(logger, **options):
    trainer = quiet_trainer(logger=logger, limit_train_batches=3, limit_val_batches=0, **options)
    trainer.fit(Writes())
    return trainer


def ours(caught):
    return [
        str(w.message) for w in caught if "lightning_ext/writers" in Path(w.filename).as_posix()
    ]


def test_an_unknown_logger_gets_the_scalars_and_one_warning(recwarn):
    warnings.simplefilter("always")
    logger = ListLogger()
    fit(logger)
    assert logger.rows == [(step, {"number": 1.5}) for step in range(3)]
    [message] = ours(recwarn)
    assert "ListLogger" in message
    assert "LoggerAdapter" in message


def test_one_class_adds_a_backend_for_a_logger_and_its_subclasses():
    class Mine(ListLogger): ...

    class Derived(Mine): ...

    class MyAdapter(LoggerAdapter, logger=Mine):
        def text(self, name, text, step):
            self.logger.rows.append((step, name, text))

    logger = Derived()
    with (writer := writer_for(quiet_trainer(logger=logger))).together():
        writer.text("note", "hello", step=4)
        writer.scalar("number", 1, step=4)
    assert logger.rows == [(4, {"number": 1.0}), (4, "note", "hello")]


@pytest.mark.parametrize("backend", ["tensorboard", "csv", "mlflow"])
def test_loggers_of_the_other_namespace_are_known(backend, tmp_path):
    other = pytest.importorskip("pytorch_lightning")
    logger = make_logger(backend, tmp_path, namespace=other.loggers)
    write_everything(writer_for(other.Trainer(accelerator="cpu", logger=logger)))
    assert [len(kind) for kind in read_back(logger)] == [1] * 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failing_backend_costs_one_warning(backend, tmp_path, monkeypatch, recwarn):
    def full_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings.simplefilter("always")
    broken, healthy = make_logger(backend, tmp_path), JSONLogger(tmp_path / "healthy")
    sdk = broken.experiment
    target, method = {
        "tensorboard": (sdk, "add_text"),
        "wandb": (sdk, "log"),
        "comet": (sdk, "log_histogram_3d"),
        "mlflow": (sdk, "log_text"),
        "csv": (None, None),
        "json": (None, None),
    }[backend]
    if target is None:
        Path(broken.log_dir, "summaries.jsonl").mkdir()  # so that opening it fails
    else:
        monkeypatch.setattr(target, method, full_disk)
    trainer = fit([broken, healthy])
    if backend in ("wandb", "comet"):
        read_back(broken)
    assert trainer.global_step == 3
    [message] = ours(recwarn)
    assert type(broken).__name__ in message
    assert [len(points) for kind in read_back(healthy) for points in kind.values()] == [3] * 5


def test_a_backend_that_recovers_gets_the_later_writes(monkeypatch):
    logger = ListLogger()
    writer = writer_for(quiet_trainer(logger=logger))
    with monkeypatch.context() as patch:
        patch.setattr(logger, "rows", None)
        with pytest.warns(UserWarning, match="failed to write step 0"):
            writer.scalar("a", 1)
    writer.scalar("a", 2)
    assert logger.rows == [(0, {"a": 2})]


@pytest.mark.parametrize("options", [{"logger": False}, {"logger": True, "fast_dev_run": 3}])
def test_without_a_logger_nothing_is_written_or_warned(options, recwarn, tmp_path):
    fit(**options)
    assert not ours(recwarn)
    assert not list(tmp_path.iterdir())


def test_together_makes_one_call_a_step_even_after_an_exception():
    logger = ListLogger()
    writer = writer_for(quiet_trainer(logger=logger))

    def write_then_fail():
        with writer.together():
            writer.scalar("a", 1, step=1)
            with writer.together():
                writer.scalar("a", 2, step=2)
                writer.scalar("b", 3, step=1)
            assert not logger.rows
            raise KeyError

    with pytest.raises(KeyError):
        write_then_fail()
    assert logger.rows == [(1, {"a": 1, "b": 3}), (2, {"a": 2})]


def test_subscribers_hear_scalars_with_no_logger_until_they_leave():
    heard = []

    def listen(scalars, step):
        heard.append((step, dict(scalars)))

    writer = writer_for(quiet_trainer())
    writer.subscribe(listen)
    writer.subscribe(listen)
    writer.scalars({"a": torch.tensor([2]), "b": np.float32(0.5), "c": True}, step=np.int64(5))
    writer.unsubscribe(listen)
    writer.scalar("a", 3)
    assert heard == [(5, {"a": 2.0, "b": 0.5, "c": 1.0})]


def test_many_tensors_cost_one_host_read():
    writer = writer_for(quiet_trainer(logger=ListLogger()))
    values = {f"v{i}": torch.tensor(float(i), requires_grad=True) for i in range(50)}
    with host_reads() as reads:
        writer.scalars(values)
    assert len(reads) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_trainer_can_be_copied_and_the_copy_writes(clone, tmp_path):
    trainer = fit([JSONLogger(tmp_path), make_logger("tensorboard", tmp_path)])
    writer_for(trainer).subscribe(lambda scalars, step: None)
    twin = clone(trainer)
    assert writer_for(twin) is not writer_for(trainer)
    writer_for(twin).scalar("later", 1)
    assert read_back(twin.logger).scalars["later"] == [(3, 1)]


def test_a_writer_does_not_keep_its_trainer_alive():
    trainer = quiet_trainer()
    writer_for(trainer).subscribe(lambda scalars, step, held=trainer: None)
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("scalar", ("a", torch.zeros(2, 3)), r"shape \(2, 3\)"),
        ("scalar", ("a", "1.0"), "is a str"),
        ("scalar", (0.5, "a"), "The name is 0.5"),
        ("histogram", ("a", "text"), "array of numbers"),
        ("image", ("a", torch.zeros(5, 6, 7)), r"shape \(5, 6, 7\)"),
        ("image", ("a", torch.zeros(1, 1, 1, 1, 1)), "has shape"),
        ("image", ("a", b"JFIF"), "PNG"),
        ("table", ("a", ["x", "y"], [[1, 2], [3]]), "Row 1"),
        ("table", ("a", ["x", "y"], [{"x": 1, "y": 2}]), "Row 0"),
        ("table", ("a", ["x", "x"], []), "distinct"),
    ],
)
def test_bad_input_says_what_is_wrong(method, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(writer_for(quiet_trainer(logger=ListLogger())), method)(*arguments)


def test_table_cells_become_plain_values(tmp_path):
    logger = JSONLogger(tmp_path)
    row = [torch.tensor(2), np.float32(0.5), None, Path("a"), math.inf, "\udce9"]
    writer_for(quiet_trainer(logger=logger)).table("t", range(6), [row])
    assert read_back(logger).tables["t"][0][1].rows == [[2, 0.5, None, "a", "Infinity", "\\udce9"]]


RGB = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)


@pytest.mark.parametrize(
    ("picture", "expected"),
    [
        (RGB, RGB),
        (RGB[:3, :3], RGB[:3, :3]),
        (Image.fromarray(RGB), RGB),
        (torch.tensor(RGB).permute(2, 0, 1) / 255, RGB),
        (torch.tensor(RGB[:3, :3]).permute(2, 0, 1), RGB[:3, :3]),
        (RGB[:, :3, 0], RGB[:, :3, 0]),
        (torch.tensor([[-2.0, 0.0, 8.0, math.nan]]).bfloat16(), [[0, 51, 255, 0]]),
        (torch.tensor([[True, False]]), [[255, 0]]),
        (torch.tensor([1, 2, 3]).reshape(3, 1, 1, 1), [[1, 2], [3, 0]]),
    ],
)
def test_pictures_become_the_pixels_that_were_meant(picture, expected):
    np.testing.assert_array_equal(Image.open(io.BytesIO(to_png("a", picture))), expected)


def test_a_figure_is_drawn_at_its_own_size():
    png = to_png("a", Figure(figsize=(2, 1), dpi=50))
    assert Image.open(io.BytesIO(png)).size == (100, 50)


@pytest.mark.parametrize("kind", [JSONLogger, CSVLogger, lambda folder: ListLogger()])
@pytest.mark.filterwarnings("ignore:ListLogger")
def test_the_run_folder_is_the_one_with_the_checkpoints(kind, tmp_path):
    trainer = fit(kind(tmp_path), enable_checkpointing=True)
    assert list(Path(run_folder(trainer)).glob("checkpoints/*.ckpt"))


def test_a_remote_folder_gets_the_side_files_and_is_the_run_folder(tmp_path):
    import fsspec

    trainer = fit(JSONLogger("memory://runs", name=tmp_path.name))
    remote = fsspec.filesystem("memory")
    assert remote.cat(f"{trainer.log_dir}/summaries.jsonl").count(b"\n") == 12
    assert remote.cat(f"{trainer.log_dir}/metrics.jsonl").count(b"\n") == 3
    assert run_folder(trainer) == trainer.logger.log_dir
    assert not list(tmp_path.iterdir())


def write_on_two_ranks():
    logger = JSONLogger("runs")
    trainer = fit(logger, devices=2, strategy="ddp")
    if trainer.is_global_zero:  # alone, so a collective call would hang
        writer_for(trainer).scalar("alone", 1)
        return run_folder(trainer), read_back(logger)._asdict()
    return None


def test_only_rank_zero_writes_and_it_waits_for_no_other(tmp_path):
    folder, logged = run_on_ranks(write_on_two_ranks, 2, tmp_path)[0]
    assert list(tmp_path.glob("runs/*/*")) == [tmp_path / folder]
    assert logged["scalars"] == {"number": [(0, 1.5), (1, 1.5), (2, 1.5)], "alone": [(3, 1)]}
    assert [step for step, _ in logged["texts"]["note"]] == [0, 1, 2]
