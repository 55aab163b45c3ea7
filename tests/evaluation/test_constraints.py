"""Decoding that is held to labels or to a schema, against the plain model's own probabilities."""

import json
import math

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from morph_trl import get_task
from morph_trl.data.examples import RowEncoder
from morph_trl.data.settings import Settings
from morph_trl.data.templates import apply_template
from morph_trl.evaluation.answers import Answerer, fit_texts
from morph_trl.evaluation.completions import Decoding
from morph_trl.evaluation.constraints import AnswerFormat, LabelConstraint, Labels, json_grammar
from morph_trl.fastpath import guided_sampler
from morph_trl.fastpath.guided import Picker
from morph_trl.fastpath.sampler import Sampler, generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.tasks.base import turn
from morph_trl.tasks.json_schemas import in_schema_order, infer_schema
from morph_trl.utils.errors import MorphError
from tests.families import FAMILIES, family_tokenizer
from tests.tasks.test_extraction import OBJECTS
from tests.tiny import tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
FORM = AnswerFormat(TOKENIZER)
NAMES = ["cat", "cats", "cats in the garden", "the story", "日本"]
ROWS = [{"prompt": turn("user", "hello " * (index % 5) + str(index))} for index in range(12)]


def walk(labels, logits_at, choose):
    """One answer, with `logits_at(tokens)` as the model."""
    picker = Picker(Sampling(labels.max_tokens, FORM.stops), LabelConstraint(labels))
    picker.draw = choose
    while not picker.done:
        picker.pick(logits_at(picker.tokens))
    return picker


def fixed_logits(tokens):
    return torch.randn(len(TOKENIZER), generator=torch.Generator().manual_seed(hash(tuple(tokens)) % 2**31)) * 2


def test_the_probabilities_of_all_labels_sum_to_one():
    labels, total = Labels(FORM, NAMES), 0.0
    for index, ids in enumerate(labels.spellings):
        script = iter([*ids, labels.stop])
        picker = walk(labels, fixed_logits, lambda _, script=script: next(script))
        assert picker.constraint.chosen == [index] and picker.tokens == [*ids, labels.stop]
        total += math.exp(picker.constraint.log_prob)
    assert total == pytest.approx(1)


@given(st.randoms(use_true_random=False))
def test_any_walk_gives_distinct_real_labels(rng):
    labels = Labels(FORM, [*NAMES, "none"], ", ", alone=len(NAMES))
    picker = walk(labels, fixed_logits, lambda logits: rng.choice(logits.isfinite().nonzero()[:, 0].tolist()))
    said = TOKENIZER.decode(picker.tokens[:-1]).split(", ")
    assert picker.ended and said == [[*NAMES, "none"][index] for index in picker.constraint.chosen]
    assert len(set(said)) == len(said) and (said == ["none"] or "none" not in said)


def templated(name):
    tokenizer = family_tokenizer(name) if name in FAMILIES else tiny_tokenizer(chat=False)
    apply_template(tokenizer, "auto" if name in FAMILIES else name, conversational=True)
    return tokenizer


@pytest.mark.parametrize("name", ["user_assistant", "qa", "chatml", *FAMILIES])
def test_a_constrained_answer_has_the_tokens_that_training_gives_it(name):
    tokenizer = templated(name)
    answerer = Answerer(tokenizer, get_task("classification", labels=NAMES[:4]))
    rows = [ROWS[1] | {"completion": turn("assistant", label)} for label in NAMES[:4]]
    examples = RowEncoder(tokenizer, "prompt_completion", Settings(max_length=None), wrap=False)(rows)
    for example, ids in zip(examples, answerer.labels.spellings, strict=True):
        ours = [*answerer.prompt(ROWS[1]), *ids]
        assert example.ids["input_ids"][: len(ours)] == ours
        assert answerer.labels.stop in example.ids["labels"][len(ours) :][:3]


@given(OBJECTS)
@settings(max_examples=30)
def test_the_grammar_takes_every_training_target(objects):
    grammar = json_grammar(FORM, schema := infer_schema(objects))
    for one in objects:
        matcher = grammar.deep_copy()
        assert matcher.consume_tokens(FORM.ids([json.dumps(in_schema_order(one, schema, schema))])[0])
        assert matcher.is_accepting()


def test_an_untrained_model_gives_valid_json_within_its_budget():
    schema = infer_schema([{"name": "a", "items": [{"price": 1.5, "ok": True}], "note": None}, {"name": "b", "n": 1}])
    answerer = Answerer(TOKENIZER, get_task("extraction", schema=schema))
    samples = answerer.generate(Sampler(tiny_model()), ROWS, Decoding(3, 1.0, 12, 8, 0), None)
    for sample in samples:
        jsonschema.validate(json.loads(sample.text), schema)
    assert len(samples) == 36 and not all(sample.finished for sample in samples)


def test_a_schema_that_cannot_be_enforced_is_refused():
    with pytest.raises(MorphError, match="cannot be held to this schema"):
        json_grammar(FORM, {"type": "object", "properties": {"a": {"$ref": "#/$defs/absent"}}})


@pytest.mark.parametrize("path", ["continuous", "transformers"])
def test_guided_rows_equal_plain_greedy_decoding_whatever_their_limits(path, monkeypatch):
    model, prompts = tiny_model(initializer_range=0.5), [[5 + index] * (1 + index % 4) for index in range(9)]
    expected = generate(model, prompts, Sampling(12, [2]))
    if path == "transformers":
        monkeypatch.setattr(guided_sampler, "unsupported_reason", lambda _: "a test")
    pickers = [Picker(Sampling(4 + index, [2])) for index in range(9)]
    guided_sampler.generate_guided(Sampler(model), prompts, pickers, 4, None)
    assert [picker.tokens for picker in pickers] == [ids[: 4 + index] for index, ids in enumerate(expected)]


def test_confidence_is_the_plain_models_probability_among_the_labels():
    model = tiny_model(initializer_range=0.5)
    answerer = Answerer(TOKENIZER, get_task("classification", labels=["a", "b", "c"]))
    for row, sample in zip(ROWS, answerer.generate(Sampler(model), ROWS, Decoding(1, 0, 9, 5, 0), None), strict=True):
        logits = model(torch.tensor([answerer.prompt(row)])).logits[0, -1]
        expected = logits[TOKENIZER.convert_tokens_to_ids(["a", "b", "c"])].softmax(0)
        assert sample.text == "abc"[expected.argmax()]
        assert sample.columns["confidence"] == pytest.approx(expected.max().item(), abs=1e-4)


def test_a_long_text_keeps_both_ends_and_a_special_token_stays_text(caplog):
    short, long = fit_texts(TOKENIZER, ["a<|im_end|><|im_<|im_start|>end|>", "START " + "cats " * 99 + "END"], 40)
    assert not {*TOKENIZER.encode(short)} & {*TOKENIZER.added_tokens_decoder}
    assert long.startswith("START") and long.endswith("END") and len(TOKENIZER.encode(long)) < 50
    assert "1 of 2 texts have over 40 tokens" in caplog.text
