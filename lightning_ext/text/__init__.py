"""Tokenizers and label names: made by a DataModule, kept by a model. Not public."""

from lightning_ext.text._spec import DataSpec, DescribesData, KeepsDataSpec
from lightning_ext.text._tokenizer import EncodedTexts, Tokenizer

__all__ = ["DataSpec", "DescribesData", "EncodedTexts", "KeepsDataSpec", "Tokenizer"]
