"""Shared segments and cached words give the ids of the plain tokenizer call."""

from functools import cache, partial

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from morph_trl.data import words
from morph_trl.data.examples import RowEncoder
from morph_trl.data.masks import MarkedText, encode, tokenize
from morph_trl.data.segments import boundary_tokens, segmenter_for
from morph_trl.data.settings import Settings
from morph_trl.data.words import PATTERNS, WordCache, separates_words
from tests.data.spans import assistant, published, sentencepiece_like, system, user
from tests.tiny import CHAT, tiny_tokenizer

ATOMS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<a>", "<a>b", "[b]", "<", ">", "a", "b", "the", "The", "'s", "'"),
    *(
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "\xa0",
        "\x1c",
        "1",
        "234",
        "²",
        ".",
        "?!",
        "_",
        "e\u0301",
        "\u0301",
        "猫",
    ),
]
TEXT = st.lists(st.sampled_from(ATOMS), max_size=14).map("".join)
BYTES = partial(pre_tokenizers.ByteLevel, add_prefix_space=False)


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES(use_regex=False)])


# The normalizer, the pre-tokenizer, and whether words may be cached.
PIPELINES = {
    "GPT-2": (None, BYTES(), True),
    "SmolLM2": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), BYTES()]), True),
    **{family: (normalizers.NFC(), split_by(pattern), True) for family, pattern in PATTERNS.items()},
    "prefix space": (None, BYTES(add_prefix_space=True), False),
    "no split": (None, BYTES(use_regex=False), False),
    "trailing spaces": (None, split_by(r"\S+ *"), False),
    "strip": (normalizers.Strip(), BYTES(), False),
    "Llama 2": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), False),
    "legacy": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None, False),
}


@cache
def trained(pipeline):
    """Its merges are learned with no splitting, so that any wrong cut changes the ids."""
    normalizer, pre_tokenizer, _ = PIPELINES[pipeline]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = (
        pre_tokenizers.Metaspace(split=False) if pipeline in ("Llama 2", "legacy") else BYTES(use_regex=False)
    )
    trainer = trainers.BpeTrainer(vocab_size=1500, show_progress=False)
    bpe.train_from_iterator([a + b for a in ATOMS for b in ATOMS], trainer)
    bpe.normalizer, bpe.pre_tokenizer = normalizer, pre_tokenizer
    return bpe.to_str()


def build(pipeline, *added, kind=PreTrainedTokenizerFast):
    backend = Tokenizer.from_str(trained(pipeline))
    backend.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens(list(added))
    return kind(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT + "{# <a> [b] #}")


@st.composite
def marked_texts(draw):
    text = "".join(draw(st.lists(TEXT, max_size=4)))
    edges = sorted(draw(st.lists(st.integers(0, len(text)), max_size=4)))
    return MarkedText(text, list(zip(edges[::2], edges[1::2], strict=False)))


def flag():
    return st.sampled_from([False, False, True])


ADDED = st.builds(
    AddedToken,
    st.sampled_from(["<a>", "<a>b", "[b]", "b<", "><", "a<s>", "a b", " the", "  ", "the", "\n"]),
    **{name: flag() for name in ("lstrip", "rstrip", "single_word", "normalized")},
)


@pytest.mark.parametrize("pipeline", PIPELINES)
@given(st.lists(ADDED, max_size=3, unique_by=str), st.lists(marked_texts(), min_size=3, max_size=8), flag())
@settings(max_examples=30)
def test_any_text_has_the_same_ids_and_labels_under_any_added_tokens(pipeline, added, rows, split_special):
    assume(pipeline != "strip" or all(token.content.strip() for token in added))  # the backend panics on an empty token
    tokenizer = build(pipeline, *added)
    tokenizer.split_special_tokens = split_special
    segmenter = segmenter_for(tokenizer)
    assert tokenize(tokenizer, rows, segmenter) == [tokenize(tokenizer, [row])[0] for row in rows]


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_every_junction_of_two_atoms_has_the_same_ids(pipeline):
    tokenizer = build(pipeline)
    assert separates_words(tokenizer.backend_tokenizer) == PIPELINES[pipeline][2]
    assert len(boundary_tokens(tokenizer)) == 4
    texts = [a + between + b for a in ATOMS for b in ATOMS for between in ("", " ", "<s>")]
    assert segmenter_for(tokenizer).encode(partial(encode, tokenizer), texts) == encode(tokenizer, texts)


@pytest.mark.parametrize(
    ("added", "text"),
    [
        ([AddedToken("<a>", lstrip=True, normalized=False)], "b <a>"),
        ([AddedToken("<a>", single_word=True, normalized=False)], "b<a>"),
        ([AddedToken("<a>", rstrip=True, normalized=False)], "<a> b"),
        ([AddedToken("<a>", normalized=False), AddedToken("<a>b", lstrip=True, normalized=False)], "a <a>b"),
        ([AddedToken("b<", normalized=False)], "b<s>"),
        ([AddedToken("a<s>b", normalized=False)], "a<s>b"),
        ([AddedToken("<a>", normalized=True), AddedToken("b<", normalized=True)], "b<a>"),
        ([AddedToken("a b")], "a b"),
        ([AddedToken(" the", single_word=True)], "a the"),
    ],
)
def test_a_token_whose_match_depends_on_its_neighbors_is_not_cut_from_them(added, text):
    tokenizer = build("GPT-2", *added)
    assert segmenter_for(tokenizer).encode(partial(encode, tokenizer), [text]) == encode(tokenizer, [text])


def test_a_tokenizer_that_rewrites_its_text_or_samples_is_called_plainly():
    class Reversing(PreTrainedTokenizerFast):
        def _encode_plus(self, text, **kwargs):
            return super()._encode_plus([own[::-1] for own in text], **kwargs)

    sampling = build("GPT-2")
    sampling.backend_tokenizer.model.dropout = 0.1
    assert segmenter_for(build("GPT-2", kind=Reversing)) is None and segmenter_for(sampling) is None


def test_words_are_encoded_once_until_the_cache_is_full(monkeypatch):
    monkeypatch.setattr(words, "MAX_CHARACTERS", 8)
    cached, calls = WordCache(), []

    def by_character(texts):
        calls.append(sorted(texts))
        return [list(text.encode()) for text in texts]

    for text in ("a b b", "a b c", "a long b", "a b"):
        assert cached.encode(by_character, [text]) == [list(text.encode())]
    assert calls == [[" b", "a"], [" c"], [" long"], [" b", "a"]]


TOKENIZERS = {
    "chatml": tiny_tokenizer,
    "qwen3": partial(published, "qwen3", "<|im_start|>", "<|im_end|>"),
    "gemma3": partial(published, "gemma3", "<start_of_turn>", "<end_of_turn>"),
    "llama3": partial(published, "llama3", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "sentencepiece": sentencepiece_like,
}


@cache
def tokenizer_named(name):
    tokenizer = TOKENIZERS[name]()
    tokenizer.chat_template = tokenizer.chat_template or CHAT
    return tokenizer


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("form", ["prompt_completion", "messages", "preference", "prompt", "text"])
@given(st.lists(st.tuples(TEXT, TEXT, TEXT, st.booleans()), min_size=2, max_size=5), st.sampled_from([None, 40]))
@settings(max_examples=8)
def test_a_batch_is_encoded_as_its_rows_are_one_by_one(name, form, cells, max_length):
    rows = [
        {
            "prompt": [system(c)] * opens + [user(a)],
            "messages": [user(a), assistant(b), user(b), assistant(c)],
            "text": a + b,
            **{column: [assistant(text)] for column, text in (("completion", b), ("chosen", b), ("rejected", c))},
        }
        for a, b, c, opens in cells
    ]
    encoder = RowEncoder(tokenizer_named(name), form, Settings(max_length=max_length), wrap=False)
    assert encoder(rows) == [encoder([row])[0] for row in rows]
