"""One file for each kind of target: from the labels that were read to the numbers in a batch."""

from lightning_ext.data._codecs._base import Codec, Encoded
from lightning_ext.data._codecs._classes import ClassCodec
from lightning_ext.data._codecs._label_sets import LabelSetCodec
from lightning_ext.data._codecs._numbers import NumberCodec
from lightning_ext.data._codecs._tags import TagCodec

__all__ = ["ClassCodec", "Codec", "Encoded", "LabelSetCodec", "NumberCodec", "TagCodec"]
