"""A plain LightningModule around a small causal language model, with and without the callback.

The texts are synthetic, and of very different lengths. It takes one optimizer step on 32 of them,
whole and as 8 micro-batches, and prints how far the two updates are apart. It needs the extra
``transformers``, and downloads nothing.
"""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_ext import ExactAccumulation


class LanguageModel(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 100, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
        tokens = {"bos_token_id": 0, "eos_token_id": 0}
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        self.model = GPT2LMHeadModel(GPT2Config(**sizes, **tokens, **no_dropout))

    def training_step(self, batch):
        return self.model(**batch).loss  # the mean over this batch's tokens

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def collate(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def update(texts, steps, callbacks=()):
    model = LanguageModel()
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    options = {"max_steps": 1, "devices": 1, "barebones": True}
    trainer = Trainer(accumulate_grad_batches=steps, callbacks=list(callbacks), **options)
    trainer.fit(model, DataLoader(texts, len(texts) // steps, collate_fn=collate))
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before


if __name__ == "__main__":
    torch.manual_seed(0)
    texts = [torch.randint(100, (2 + index**2 // 16,)) for index in range(32)]
    whole = update(texts, 1)
    callback = ExactAccumulation(count="next_token_labels")
    for name, callbacks in ("Without the callback", []), ("With ExactAccumulation", [callback]):
        error = (update(texts, 8, callbacks) - whole).norm() / whole.norm()
        print(f"{name}: the update is off by {error:.4%}")
