"""Batches from Hugging Face's collators need no code."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

from lightning_ext import InputError, MaskedLossModule, SequenceClassifier, TokenClassifier
from lightning_ext.losses import MaskedCrossEntropyLoss
from tests.modules.test_exact_training import flat
from tests.support.models import labelled_texts, save_tiny_bert, sgd
from tests.support.trainers import quiet_trainer

SIZES = {"vocab_size": 30, "num_classes": 3, "dropout": 0, "token_dropout": 0, "optimizer": sgd()}


class ByName(MaskedLossModule):
    def __init__(self):
        super().__init__(MaskedCrossEntropyLoss(), optimizer=sgd())
        self.net = torch.nn.Embedding(30, 3)

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids) * attention_mask.unsqueeze(2)


class AnyName(ByName):
    def forward(self, **inputs):
        assert "labels" not in inputs
        return super().forward(inputs["input_ids"], inputs["attention_mask"])


def make_loader(size, per_token, labelled=True, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert", **options)
    rows = [dict(tokenizer(text)) for text, _ in labelled_texts(12)]
    for index, row in enumerate(rows if labelled else ()):
        row["labels"] = [n % 3 for n in row["input_ids"]] if per_token else index % 3
    kind = "ForTokenClassification" if per_token and labelled else "WithPadding"
    return DataLoader(
        rows, size, collate_fn=getattr(transformers, f"DataCollator{kind}")(tokenizer)
    )


@pytest.mark.parametrize("cls", [ByName, AnyName, SequenceClassifier, TokenClassifier])
def test_they_train_exactly_validate_and_predict(cls):
    save_tiny_bert("bert")
    per_token, weights = cls is not SequenceClassifier, []
    for size, k in ((12, 1), (4, 3)):
        torch.manual_seed(0)
        model = cls() if issubclass(cls, ByName) else cls(label_smoothing=0, **SIZES)
        trainer = quiet_trainer(accumulate_grad_batches=k)
        trainer.fit(model, make_loader(size, per_token), make_loader(size, per_token))
        weights.append(flat(model.parameters()))
    torch.testing.assert_close(*weights)
    [batch] = make_loader(12, per_token)
    scored = trainer.callback_metrics["val/loss"]
    [logits] = trainer.predict(model, make_loader(12, per_token, labelled=False))
    torch.testing.assert_close(
        scored, F.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten())
    )
    assert torch.equal(model.padding_mask(batch), batch["attention_mask"].bool())


def test_padding_on_the_left_and_other_names_are_refused():
    save_tiny_bert("bert")
    with pytest.raises(InputError, match="padding_side"):
        quiet_trainer().fit(SequenceClassifier(**SIZES), make_loader(4, False, padding_side="left"))
    with pytest.raises(InputError, match="needs input_ids, attention_mask, but the batch has ids"):
        ByName().training_loss({"ids": torch.ones(1), "labels": torch.ones(1)})
