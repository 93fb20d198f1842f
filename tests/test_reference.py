"""The API reference has every public name, with its arguments and an example."""

import inspect
import re
from importlib import import_module
from pkgutil import resolve_name

import pytest

import lightning_ext
from lightning_ext import losses
from tests.support.trainers import ROOT
from tests.test_public_api import PACKAGES, is_ours

TEXT = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
LISTED = {name: resolve_name(name) for name in re.findall(r"^::: (\S+)", TEXT, re.M)}


def test_every_public_name_is_listed_once():
    packages = [lightning_ext, *(import_module(f"lightning_ext.{name}") for name in PACKAGES)]
    public = {getattr(package, name) for package in packages for name in package.__all__}
    assert set(LISTED.values()) == public - {lightning_ext.summary}
    assert len(set(LISTED.values())) == TEXT.count("::: ")


@pytest.mark.parametrize("name", LISTED)
def test_a_name_has_an_example_and_a_class_has_its_arguments(name):
    thing = LISTED[name]
    text = inspect.cleandoc(thing.__doc__)
    assert re.search(r"^Example:\n +>>> ", text, re.M) or name == "lightning_ext.cli.main"
    if not inspect.isclass(thing) or not is_ours(thing.__init__):
        return
    for base in re.findall(r"takes the arguments of `(\w+)`", text):
        text += resolve_name(f"lightning_ext.modules.{base}").__doc__
    arguments = set(inspect.signature(thing).parameters) - {"args", "kwargs"}
    assert arguments <= set(re.findall(r"^ +(\w+): ", text, re.M))


@pytest.mark.parametrize("name", sorted(set(losses.__all__) - {"LossTerms"}))
def test_a_loss_has_its_formula(name):
    assert re.search(r"```text\n[^`]*\bloss = ", getattr(losses, name).__doc__)


def test_the_version_is_the_same_everywhere():
    latest = re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1]
    assert lightning_ext.__version__ == latest
    assert f'\nversion = "{latest}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")
