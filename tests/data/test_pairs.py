import json
import warnings

import pytest
from lightning.pytorch import Trainer

from lightning_ext import InputError, TextClassificationData
from lightning_ext.text import DataSpec
from tests.data.support import Keeper, json_lines, rows_of, save, save_csv
from tests.text.support import bert

PAIRS = [(f"a man sings song {i}", f"someone makes music, take {i}") for i in range(8)]
LABELS = ["yes", "no"] * 4
TRIPLES = [(*pair, label) for pair, label in zip(PAIRS, LABELS, strict=True)]
NAMES = ["premise", "hypothesis"]


def in_file():
    return save_csv([("id", *NAMES, "label"), *((i, *row) for i, row in enumerate(TRIPLES))])


def trainer():
    return Trainer(fast_dev_run=True, logger=False, enable_progress_bar=False, accelerator="cpu")


def trained():
    data = TextClassificationData(in_file(), text_column=NAMES, val_fraction=0)
    return data, data.complete_spec(DataSpec())


@pytest.mark.parametrize(
    "source",
    [
        lambda: TRIPLES,
        lambda: (PAIRS, LABELS),
        lambda: list(zip(PAIRS, LABELS, strict=True)),
        lambda: save(json_lines({"text": r[:2], "label": r[2]} for r in TRIPLES), "a.jsonl"),
        in_file,
    ],
)
def test_a_pair_is_its_first_text_a_separator_and_its_second(source):
    rows, options = source(), {"text_column": NAMES} if source is in_file else {}
    data = TextClassificationData(rows, rows, predict_file=rows if options else PAIRS, **options)
    tokenizer = data.complete_spec(DataSpec()).tokenizer
    batch = next(iter(data.val_dataloader()))
    for ids, pair in zip(rows_of(batch), PAIRS, strict=True):
        end = ids.index(tokenizer.separator)
        sides = tokenizer.decode(list(ids[:end])), tokenizer.decode(list(ids[end + 1 :]))
        assert sides == (pair[0], pair[1].replace(",", " ,"))
    assert (batch[1].tolist(), data.predict_texts) == ([1, 0] * 4, PAIRS)


@pytest.mark.parametrize(
    "rows",
    [
        [("note", *NAMES[::-1]), *(("x", second, first) for first, second in PAIRS)],
        [NAMES[::-1], *(pair[::-1] for pair in PAIRS)],
        PAIRS,
    ],
)
def test_a_restored_model_finds_its_two_columns_again(rows):
    data = TextClassificationData(predict_file=save_csv(rows, "new.csv"))
    data.load_state_dict(json.loads(json.dumps(trained()[0].state_dict())))
    assert data.predict_texts == PAIRS


def test_a_model_of_pairs_is_enough_to_find_them():
    spec = trained()[1]
    for source in "data.csv", PAIRS:
        data = TextClassificationData(predict_file=source)
        trainer().predict(Keeper(spec), data)
        assert data.predict_texts == PAIRS


def test_the_wrong_kind_of_input_is_refused_with_the_argument_to_set():
    singles = [(first, label) for first, _, label in TRIPLES]
    with pytest.raises(InputError, match=r"trained on pairs.*text_column"):
        trainer().test(Keeper(trained()[1]), TextClassificationData(test_file=singles))
    with pytest.raises(InputError, match=r"trained on pairs.*text_column"):
        trainer().predict(
            Keeper(trained()[1]), TextClassificationData(predict_file=save_csv(singles, "b.csv"))
        )
    spec = TextClassificationData(singles).complete_spec(DataSpec())
    with pytest.raises(InputError, match=r"trained on single texts.*text_column"):
        trainer().test(Keeper(spec), TextClassificationData(test_file=TRIPLES))
    with pytest.raises(InputError, match="position 1: found the one text"):
        TextClassificationData([(PAIRS[0], "a"), ("alone", "b")]).setup("fit")
    with pytest.raises(InputError, match="one column, or two"):
        TextClassificationData(text_column=[0, 1, 2])


def test_a_pretrained_tokenizer_gets_its_separator_from_data_with_pairs_only():
    known = DataSpec(("no", "yes"), bert())
    assert TextClassificationData(TRIPLES).complete_spec(known).tokenizer.separator == 3
    assert TextClassificationData([row[1:] for row in TRIPLES]).complete_spec(known) == known


def test_a_pair_with_an_empty_side_is_kept_and_reported():
    rows = [(("a", ""), "x"), (("b", "c"), "y")]
    with pytest.warns(UserWarning, match="1 pair with one text empty"):
        assert len(TextClassificationData(rows, val_fraction=0).train_dataloader().dataset) == 2


def test_one_side_of_a_pair_is_read_alone_only_on_purpose():
    flag = r"--data.text_column '\[premise, hypothesis\]'"
    alike = save_csv(
        [(*NAMES, "label"), *((a, a + "!", label) for a, _, label in TRIPLES)], "b.csv"
    )
    with pytest.raises(InputError, match=flag):
        TextClassificationData(alike).setup("fit")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        TextClassificationData(in_file(), text_column="premise").setup("fit")
