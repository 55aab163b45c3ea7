"""Caching the token ids of words, for the tokenizers whose tokens never run from a word into the space after it.

Most of a byte-level BPE tokenizer's time goes to the regular expression that cuts a text into words. Those of the
common families are listed here. Any other tokenizer is not cached.
"""

import json
import re
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, cast

from morph_trl.utils.types import JsonDict

if TYPE_CHECKING:
    import tokenizers

Encode = Callable[[list[str]], list[list[int]]]

MAX_CHARACTERS = 300_000  # of cached words: about 10 MB with their ids
_WORD_END = re.compile(r"(?<=[!-~])(?= )")
# Like GPT-2's, which `ByteLevel` has built in, these never look behind, and match no space after a visible character.
_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    family: "|".join([_CONTRACTIONS, words, _SPACES])
    for family, words in {
        "Llama 3": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        "Qwen2": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        "Qwen3.5": r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    }.items()
}


class WordCache:
    """The ids of recent words. Exact for a tokenizer that `separates_words`."""

    def __init__(self) -> None:
        self._ids: dict[str, list[int]] = {}
        self._characters = 0

    def encode(self, encode: Encode, texts: list[str]) -> list[list[int]]:
        """`encode(texts)`, from one call on the words that are not cached."""
        known, words = self._ids, [_WORD_END.split(text) for text in texts]
        new = list(set(chain.from_iterable(words)).difference(known))
        known.update(zip(new, encode(new), strict=True))
        self._characters += sum(map(len, new))
        if self._characters > MAX_CHARACTERS:
            self._ids, self._characters = {}, 0
        return [list(chain.from_iterable(map(known.__getitem__, own))) for own in words]


def separates_words(backend: "tokenizers.Tokenizer") -> bool:
    """Whether a text's ids are those of its two sides, at any space that follows a visible ASCII character."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or re.search(r"[^ ] ", token.content) for token in added):
        return False
    try:
        normalizers, steps = _steps(backend.normalizer), _steps(backend.pre_tokenizer)
    except Exception:  # a step that is written in Python cannot be serialized
        return False
    if any(step["type"] != "NFC" for step in normalizers) or not steps:
        return False
    *before, last = steps
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    if last["use_regex"]:
        return all(step["type"] == "Digits" for step in before)
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    return any(before == [split | {"pattern": {"Regex": pattern}}] for pattern in PATTERNS.values())


def _steps(component: object) -> list[JsonDict]:
    """A normalizer or a pre-tokenizer, as the list of its steps in `tokenizer.json`."""
    if component is None:
        return []
    step = json.loads(cast(bytes, component.__getstate__()))
    return step.get("normalizers", step.get("pretokenizers", [step]))
