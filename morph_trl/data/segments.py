"""Tokenizing each distinct segment of a batch once.

A `tokenizers` backend first cuts a text at its added tokens, and then treats the parts independently. So the ids of a
text are those of its segments, joined, where a segment runs from one such token to the next. Rendered conversations
share most of their segments: the system turn, the role headers, often the answer.
"""

import re
from collections.abc import Iterable
from operator import add
from typing import TYPE_CHECKING

from morph_trl.data.words import Encode, WordCache, separates_words
from morph_trl.utils.types import Tokenizer

if TYPE_CHECKING:
    from tokenizers import AddedToken


class Segmenter:
    """Cuts texts before each of `tokens`, which come from `boundary_tokens`. Segments go through `words`."""

    def __init__(self, tokens: Iterable[str], words: WordCache | None) -> None:
        self._words = words
        alternatives = "|".join(map(re.escape, tokens)) or "(?!)"
        self._boundary = re.compile(f"({alternatives})")
        self._up_to_last = re.compile(f".*(?={alternatives})", re.DOTALL)

    def split(self, text: str) -> list[str]:
        """The segments of `text`. Each but the first starts with its token, so it gains no leading space."""
        parts = self._boundary.split(text)
        return [parts[0], *map(add, parts[1::2], parts[2::2])]

    def last(self, text: str) -> str:
        """The last segment of `text`, which is all that can merge with a continuation."""
        found = self._up_to_last.match(text)
        return text[found.end() :] if found else text

    def encode(self, encode: Encode, texts: list[str]) -> list[list[int]]:
        """`encode(texts)`, from one call on the distinct segments. Equal texts share one list."""
        segments = {text: self.split(text) for text in dict.fromkeys(texts)}
        distinct = list({segment: None for parts in segments.values() for segment in parts})
        encoded = self._words.encode(encode, distinct) if self._words else encode(distinct)
        known = dict(zip(distinct, encoded, strict=True))
        joined: dict[str, list[int]] = {}
        for text, parts in segments.items():
            ids = joined[text] = []
            for segment in parts:
                ids += known[segment]
        return [joined[text] for text in texts]


def segmenter_for(tokenizer: Tokenizer) -> Segmenter | None:
    """A `Segmenter` that keeps this tokenizer's ids; None unless they come straight from a deterministic backend."""
    from transformers import TokenizersBackend

    for method in ("__call__", "_encode_plus"):  # a subclass may rewrite the text first
        if getattr(getattr(tokenizer, method, None), "__func__", None) is not getattr(TokenizersBackend, method):
            return None
    model = tokenizer.backend_tokenizer.model
    if getattr(model, "dropout", None) or getattr(model, "alpha", None):
        return None
    return Segmenter(boundary_tokens(tokenizer), WordCache() if separates_words(tokenizer.backend_tokenizer) else None)


def boundary_tokens(tokenizer: Tokenizer) -> list[str]:
    """The template's added tokens at which the backend cuts a text wherever they occur, whatever surrounds them."""
    if tokenizer.split_special_tokens:
        return []
    added = list(tokenizer.backend_tokenizer.get_added_tokens_decoder().values())
    written = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    # What is left of each added token from a later bracket on. A match of that token could reach into a boundary.
    tails = {token.content[found.start() + 1 :] for token in added for found in re.finditer("[<[]", token.content[1:])}

    def always_cuts(token: "AddedToken") -> bool:
        text = token.content
        # A bracket is neither a space nor a word character, so it does not affect how the previous token matches.
        if text[0] not in "<[" or token.normalized or token.lstrip or token.single_word:
            return False
        extended = any(other.content.startswith(text) and other.content != text for other in added)
        return not extended and not any(tail.startswith(text) or text.startswith(tail) for tail in tails)

    return [token.content for token in added if token.content in written and always_cuts(token)]
