"""Add a tagger's decoding to its graph: `TagDecoder`, for a whole batch, in ONNX's operators.

It needs two loops whose lengths depend on the values, which torch cannot trace.
"""

from itertools import product
from typing import Any

import numpy as np

from lightning_ext.modules import LEAST_PROBABILITY, TagDecoder, Tagging
from lightning_ext.text import OUTSIDE, Span, Tokenizer, tags_of

_NUMBERS = {"minus": -1, "zero": 0, "one": 1, "two": 2, "four": 4}
_LISTS = {"by_word": [1], "by_type": [2], "top": [3], "flat": [0, -1], "shift": [0, -1, 0, 0, 1, 0]}
_LISTS |= {"unshift": [0, 1, 0, 0, -1, 0], "previous": [0, 1, 0, -1], "first_axis": [0]}

# The probabilities before calibration, in float64, with each row's words moved to its front.
_WORDS = """
    given = OptionalHasElement (word_starts)
    marked = If (given) <
        then_branch = as_given () => (int64[?, ?] padded) {
            flags = OptionalGetElement (word_starts)
            numbers = Cast <to = 7> (flags)
            padded = Pad (numbers, io_pads)
        },
        else_branch = by_spelling () => (int64[?, ?] spelled) {
            known = Clip (filled_inputs, zero, last_id)
            spelled = Gather (starts_word, known)
        }>
    size = Shape (marked)
    time = Gather (size, one)
    place = Range (zero, time, one)
    row_lengths = Unsqueeze (filled_lengths, by_word)
    is_real = Less (place, row_lengths)
    first_tokens = Where (is_real, marked, zero)
    is_first = Cast <to = 9> (first_tokens)
    counted = CumSum (first_tokens, one)
    word_of = Sub (counted, first_tokens)
    times = Unsqueeze (time, first_axis)
    is_word, token_of = TopK (first_tokens, times)
    tokens = Unsqueeze (token_of, by_type)
    calibrated = GatherND <batch_dims = 1> (filled_output, tokens)
    wide = Cast <to = 11> (calibrated)
    powers = Pow (wide, temperature)
    totals = ReduceSum (powers, by_type)
    shares = Div (powers, totals)
    word_flags = Unsqueeze (is_word, by_type)
    is_kept = Cast <to = 9> (word_flags)
    probabilities = Where (is_kept, shares, nothing)
    likeliest = ArgMax <axis = 2, keepdims = 0> (probabilities)
"""

# As TagDecoder._chain and _candidates. No more than three spans from one word can be likely enough.
_CANDIDATES = """
    typed = MatMul (probabilities, in_type)
    inside = Min (typed, certain)
    open = MatMul (probabilities, may_go_on)
    continuing = MatMul (probabilities, may_continue)
    next_continues = Pad (continuing, shift)
    link = Min (open, next_continues)
    link_before = Pad (link, unshift)
    unlinked = Sub (inside, link_before)
    opens = Max (unlinked, nothing)
    divisor = Max (inside, tiny)
    ratio = Div (link, divisor)
    goes_on = Min (ratio, certain)
    kind_shape = Shape (inside)
    all_kinds = Expand (kinds, kind_shape)
    no_codes = Mul (word_flags, no_three)
    no_chances = Cast <to = 11> (no_codes)
    reached_, goes_, chances, codes = Loop (time, true, opens, goes_on, no_chances, no_codes) <
        body = by_length (int64 i, bool go, double[?, ?, ?] reached, double[?, ?, ?] goes,
                          double[?, ?, ?] best, int64[?, ?, ?] best_codes)
            => (bool more, double[?, ?, ?] further, double[?, ?, ?] goes_next,
                double[?, ?, ?] better, int64[?, ?, ?] better_codes) {
            further = Mul (reached, goes)
            chance = Sub (reached, further)
            is_likely = Greater (chance, least)
            size_class = Min (i, two)
            has_tags = Gather (can_be_tagged, size_class)
            is_candidate = And (is_likely, has_tags)
            new = Where (is_candidate, chance, nothing)
            offset = Mul (i, num_kinds)
            new_codes = Add (all_kinds, offset)
            all_chances = Concat <axis = 2> (best, new)
            all_codes = Concat <axis = 2> (best_codes, new_codes)
            better, chosen = TopK (all_chances, top)
            better_codes = GatherElements <axis = 2> (all_codes, chosen)
            goes_next = Pad (goes, shift)
            farthest = ReduceMax <keepdims = 0> (further)
            more = Greater (farthest, least)
        }>
    span_chances = Reshape (chances, flat)
    span_codes = Reshape (codes, flat)
    span_kinds = Mod (span_codes, num_kinds)
    extra_words = Div (span_codes, num_kinds)
    place_column = Unsqueeze (place, by_word)
    start_cells = Add (no_codes, place_column)
    span_starts = Reshape (start_cells, flat)
    span_ends = Add (span_starts, extra_words)
"""

# As TagDecoder.classes.
# A word's role is 4 times its type, 2 if it ends a span and 1 if it starts one.
_CHOICE = """
    likeliest_kind = ArgMax <axis = 2, keepdims = 0> (typed)
    unclaimed = Gather (free_roles, likeliest_kind)
    left_, roles = Loop (time, true, span_chances, unclaimed) <
        body = by_chance (int64 j, bool again, double[?, ?] left, int64[?, ?] so_far)
            => (bool any_left, double[?, ?] rest, int64[?, ?] painted) {
            pick = ArgMax <axis = 1> (left)
            picked = GatherElements <axis = 1> (left, pick)
            start = GatherElements <axis = 1> (span_starts, pick)
            end = GatherElements <axis = 1> (span_ends, pick)
            kind = GatherElements <axis = 1> (span_kinds, pick)
            is_found = Greater (picked, nothing)
            from_start = GreaterOrEqual (place, start)
            to_end = LessOrEqual (place, end)
            within = And (from_start, to_end)
            covered = And (within, is_found)
            at_start = Equal (place, start)
            at_end = Equal (place, end)
            first_bit = Where (at_start, one, zero)
            last_bit = Where (at_end, two, zero)
            bits = Add (first_bit, last_bit)
            base = Mul (kind, four)
            role = Add (base, bits)
            painted = Where (covered, role, so_far)
            starts_before = LessOrEqual (span_starts, end)
            ends_after = GreaterOrEqual (span_ends, start)
            overlaps = And (starts_before, ends_after)
            rest = Where (overlaps, nothing, left)
            highest = ReduceMax <keepdims = 0> (rest)
            any_left = Greater (highest, nothing)
        }>
    word_kinds = Div (roles, four)
    kinds_before = Pad (word_kinds, previous, minus)
    follows_its_kind = Equal (word_kinds, kinds_before)
    first_choices = Gather (class_of_role, roles)
    second_choices = Gather (class_of_role_after_its_kind, roles)
    decoded = Where (follows_its_kind, second_choices, first_choices)
    has_class = GreaterOrEqual (decoded, zero)
    word_tags = Where (has_class, decoded, likeliest)
"""

_TOKENS = """
    last_place = Sub (time, one)
    word_index = Min (word_of, last_place)
    token_tags = GatherElements <axis = 1> (word_tags, word_index)
    filled_tags = Where (is_first, token_tags, minus)
    tags = Slice (filled_tags, io_start, io_stop, io_axes)
"""
_SHARED = {"word_starts", "tags", "filled_inputs", "filled_lengths", "filled_output"}


def add_tags(graph: Any, task: Tagging, tokenizer: Tokenizer) -> None:
    """Add the optional input ``word_starts`` and the output ``tags``."""
    from onnx import TensorProto, helper, numpy_helper, parser

    constants = {name: np.array(value, np.int64) for name, value in (_NUMBERS | _LISTS).items()}
    constants |= {
        "nothing": np.array(0.0),
        "temperature": np.array(float(task.calibration.temperature)),
        "starts_word": _starts_word(tokenizer),
        "last_id": np.array(tokenizer.vocab_size - 1, np.int64),
    }
    steps = "word_tags = Identity (likeliest)"
    if task.decoder is not None and task.scheme is not None:
        steps, constants = _CANDIDATES + _CHOICE, constants | _tables(task.decoder, task.scheme)
    added = parser.parse_graph(f"decoding () => () {{ {_WORDS} {steps} {_TOKENS} }}")
    added.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    _set_names_apart(added)
    graph.node.extend(added.node)
    graph.initializer.extend(added.initializer)
    flags = helper.make_tensor_type_proto(TensorProto.BOOL, ["batch", "time"])
    graph.input.append(
        helper.make_value_info("word_starts", helper.make_optional_type_proto(flags))
    )
    graph.output.append(helper.make_tensor_value_info("tags", TensorProto.INT64, ["batch", "time"]))


def _set_names_apart(graph: Any) -> None:
    """Keep the names from those of the traced network, which are its operators' and arguments'."""

    def own(name: str) -> str:
        return name if name in _SHARED or name.startswith("io_") else f"decoding_{name}"

    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = own(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = map(own, list(node.input)), map(own, list(node.output))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _set_names_apart(attribute.g)


def _starts_word(tokenizer: Tokenizer) -> Any:
    """Return 1 for each token that is spelled as a word's first. Punctuation may be so too."""
    spellings = tokenizer.spellings()
    if any(spelling.startswith("##") for spelling in spellings) and tokenizer.is_pretrained:
        starts = [not spelling.startswith("##") for spelling in spellings]
    else:
        starts = [spelling.startswith(("▁", "Ġ")) for spelling in spellings]
    flags = np.array(starts, np.int64)
    flags[tokenizer.encode_words([[]]).ids] = 0  # what stands around each sentence
    return flags


def _tables(decoder: TagDecoder, scheme: str) -> dict[str, Any]:
    classes, count = decoder.class_of, len(decoder.types)

    def class_of_role(kind: str, is_last: int, is_first: int, *, after_its_kind: bool) -> int:
        size, at = (1, 0) if is_first and is_last else (3, 0 if is_first else 1 + is_last)
        spans = [Span(kind, 0, 1)] if after_its_kind else []
        return classes.get(tags_of([*spans, Span(kind, 1, 1 + size)], 1 + size, scheme)[1 + at], -1)

    def by_role(*, after_its_kind: bool) -> list[int]:
        roles = product(decoder.types, (0, 1), (0, 1))
        found = [class_of_role(*role, after_its_kind=after_its_kind) for role in roles]
        return [*found, classes.get(OUTSIDE, -1)]

    whole = {
        "kinds": range(count),
        "num_kinds": count,
        "no_three": [0, 0, 0],
        "free_roles": [4 * count if OUTSIDE in classes else 4 * at + 3 for at in range(count)],
        "class_of_role": by_role(after_its_kind=False),
        "class_of_role_after_its_kind": by_role(after_its_kind=True),
    }
    real = {"least": LEAST_PROBABILITY, "certain": 1, "tiny": 1e-30, "in_type": decoder.in_type}
    real |= {"may_go_on": decoder.may_go_on, "may_continue": decoder.may_continue}
    can_be_tagged = [[decoder.can_tag(kind, size) for kind in decoder.types] for size in (1, 2, 3)]
    return (
        {name: np.array(value, np.int64) for name, value in whole.items()}
        | {name: np.array(value, np.float64) for name, value in real.items()}
        | {"can_be_tagged": np.array(can_be_tagged), "true": np.array(True)}
    )
