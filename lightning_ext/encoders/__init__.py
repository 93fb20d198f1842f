"""Padded sequences to features. No encoder lets padding reach a real position."""

from lightning_ext.encoders._bag import BagEncoder
from lightning_ext.encoders._base import Encoder, Pooling as Pooling
from lightning_ext.encoders._building import (
    build_encoder as build_encoder,
    built_width as built_width,
)
from lightning_ext.encoders._cnn import CNNEncoder
from lightning_ext.encoders._context import ContextEncoder as ContextEncoder
from lightning_ext.encoders._embedding import (
    Standardise as Standardise,
    TokenEmbedding as TokenEmbedding,
)
from lightning_ext.encoders._ngrams import NGramScores as NGramScores
from lightning_ext.encoders._padding import (
    Lengths as Lengths,
    as_lengths as as_lengths,
    check_lengths as check_lengths,
    clear_padding as clear_padding,
)
from lightning_ext.encoders._pairs import PairComparison as PairComparison, in_second as in_second
from lightning_ext.encoders._pooling import Pooler as Pooler
from lightning_ext.encoders._pretrained import PretrainedEncoder
from lightning_ext.encoders._rnn import RNNEncoder
from lightning_ext.encoders._spelling import SpelledEmbedding as SpelledEmbedding
from lightning_ext.encoders._tfidf import TfIdfScores as TfIdfScores
from lightning_ext.encoders._transformer import TransformerEncoder
from lightning_ext.encoders._transitions import Transitions as Transitions

__all__ = [
    "BagEncoder",
    "CNNEncoder",
    "Encoder",
    "PretrainedEncoder",
    "RNNEncoder",
    "TransformerEncoder",
]
