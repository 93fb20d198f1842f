"""Set-up for the tests and the doctests."""

import os
from pathlib import Path

# The logger SDKs read these when first imported. Without them they report to servers even offline.
for line in (Path(__file__).parent / "tests" / "offline.env").read_text().split():
    name, value = line.split("=")
    os.environ[name] = value
# Tests run side by side, and their tensors are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402
from lightning_utilities.core.inheritance import get_all_subclasses  # noqa: E402
from torch.utils.data import BatchSampler, DataLoader  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of names: a packed file holds the time, and workers must agree on names."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    """Skip the tests marked ``gpu`` where there is none."""
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Run each test seeded, in a folder of its own, and undo what it leaves in the environment."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def _unpatched_loaders():
    """Lightning patches these while a hook makes a loader, and leaves them so if it raises."""
    bases = DataLoader, BatchSampler
    classes = {*bases, *(cls for base in bases for cls in get_all_subclasses(base))}
    names = "__init__", "__setattr__", "__delattr__"
    before = {(cls, name): vars(cls).get(name) for cls in classes for name in names}
    yield
    for (cls, name), method in before.items():
        if f"__old{name}" in vars(cls):
            delattr(cls, f"__old{name}")
            delattr(cls, name) if method is None else setattr(cls, name, method)
