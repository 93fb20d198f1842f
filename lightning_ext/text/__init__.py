"""Tokenizers and label names: made by a DataModule, kept by a model. Not public."""

from lightning_ext.text._learning import case_matters
from lightning_ext.text._pieces import Piece, cut_words
from lightning_ext.text._spec import DataSpec, DescribesData, KeepsDataSpec, TaskName
from lightning_ext.text._tokenizer import EncodedTexts, Tokenizer
from lightning_ext.text._vectors import read_word_vectors

__all__ = [
    "DataSpec",
    "DescribesData",
    "EncodedTexts",
    "KeepsDataSpec",
    "Piece",
    "TaskName",
    "Tokenizer",
    "case_matters",
    "cut_words",
    "read_word_vectors",
]
