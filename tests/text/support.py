"""Tiny tokenizers of the kinds that pretrained encoders bring."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lightning_ext.text import Tokenizer

CORPUS = ["a man sings a song in New York", "someone makes music, and sings!"] * 5


def _trained(backend, trainer, max_length):
    backend.train_from_iterator(CORPUS, trainer)
    backend.enable_padding(length=40)  # as some are stored
    backend.enable_truncation(30)
    return Tokenizer(backend.to_str(), max_length)


def bert(max_length=12):
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    trainer = trainers.WordPieceTrainer(special_tokens=special, show_progress=False)
    return _trained(backend, trainer, max_length)


def _byte_level(post_processor, special, max_length):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder, backend.post_processor = decoders.ByteLevel(), post_processor
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    return _trained(backend, trainer, max_length)


def roberta(max_length=12):
    form = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return _byte_level(form, ["<s>", "<pad>", "</s>"], max_length)


def gpt(max_length=12, special=("<|endoftext|>",)):
    return _byte_level(processors.ByteLevel(), list(special), max_length)
