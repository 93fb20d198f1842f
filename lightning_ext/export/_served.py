"""The function that the graph stands for, and inputs to try it on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_ext.modules import Classifier, SequenceRegressor, TokenClassifier

Batch = tuple[Tensor, Tensor]

_LONG_SEQUENCE = 300


class Served(nn.Module):
    """A model, with probabilities in place of logits.

    Attributes:
        per_position: Whether the output has a time dimension.
        output_name: What the graph calls the output.
        longest: The most positions to try.
    """

    def __init__(self, model: Classifier | SequenceRegressor) -> None:
        super().__init__()
        self.model = model
        self.per_position = isinstance(model, TokenClassifier)
        self.output_name = "probabilities" if isinstance(model, Classifier) else "estimates"
        tokenizer = model.data_spec.tokenizer
        self.longest = tokenizer.max_length if tokenizer else _LONG_SEQUENCE

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        output: Tensor = self.model(inputs, lengths)
        return self.model.to_probabilities(output) if isinstance(self.model, Classifier) else output

    def random_batch(self, lengths: Sequence[int], time: int) -> Batch:
        """Return ids, or features on the training rows' scale. The padding is random too."""
        sizes, spec = self.model._blueprint.sizes, self.model.data_spec
        generator = torch.Generator().manual_seed(time)
        if sizes.vocab_size:
            inputs = torch.randint(sizes.vocab_size, (len(lengths), time), generator=generator)
        else:
            shape = len(lengths), time, sizes.input_size or 1
            noise = torch.randn(shape, generator=generator, dtype=torch.float32)
            mean, std = map(noise.new_tensor, (spec.feature_mean or 0, spec.feature_std or 1))
            inputs = mean + std * noise
        return inputs, torch.tensor(lengths)
