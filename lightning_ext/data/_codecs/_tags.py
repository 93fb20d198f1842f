"""One class for each word."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_ext._core import IGNORED
from lightning_ext.data._codecs._classes import ClassCodec, class_indices
from lightning_ext.data._examples import Examples
from lightning_ext.data._notices import counted, warn
from lightning_ext.text import DataSpec, EncodedTexts


class TagCodec(ClassCodec):
    """Puts the index of a word's tag on its first token, and -100 on every other token."""

    per_position = True

    def strata(self, examples: Examples) -> Sequence[Hashable]:
        """Class a sentence by its rarest tag, so that rare tags are shared out too."""
        counts = Counter(chain.from_iterable(examples.labels))
        return [min(tags, key=counts.__getitem__, default="") for tags in examples.labels]

    def encode(
        self, examples: Examples, spec: DataSpec, tokens: EncodedTexts | None
    ) -> NDArray[Any]:
        assert tokens is not None
        assert tokens.words is not None
        indices = class_indices(examples, spec.labels or ()) | {"": IGNORED}
        tags = np.fromiter((indices[tag] for row in examples.labels for tag in row), np.int32)
        first_words = np.cumsum([0, *map(len, examples.labels[:-1])])
        words = tokens.words + np.repeat(first_words, np.diff(tokens.offsets))
        starts = tokens.words >= 0
        targets = np.full(len(tokens.ids), IGNORED, np.int32)
        targets[starts] = tags[words[starts]]
        if starts.sum() < len(tags):
            lost = np.delete(np.concatenate(examples.word_positions), words[starts])
            warn(
                f"{examples.source}: not scoring {counted(len(lost), 'word')} with no token, such "
                f"as an invisible character ({examples.at(lost.tolist())})."
            )
        return targets
