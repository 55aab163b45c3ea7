"""Constraints on decoding: an answer that is one of some labels, several of them, or JSON under a schema."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from morph_trl.data.chat import MARK, Chat, turn_ending
from morph_trl.data.masks import MarkedText, mark_chat, render_prompt, tokenize
from morph_trl.data.templates import stop_token_ids
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict, Tokenizer

# The spacing of `json.dumps`, which training uses. With free whitespace, a model can write it without end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CLOSERS = ("}", "]", '"', ",")


class AnswerFormat:
    """How an answer is tokenized in training, under the tokenizer's chat template.

    Attributes:
        opening: The tokens between the generation prompt and every answer, such as an empty reasoning block.
        lead: The spaces that follow them, which belong to the answer's first token.
        stops: The stop tokens, first the one that is trained.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, ending = tokenizer, turn_ending(tokenizer)
        question = [{"role": "user", "content": "Question"}]
        chat = Chat([*question, {"role": "assistant", "content": MARK}], None, 1, False)
        marked = mark_chat(tokenizer, chat, ending, {})
        before = marked.text.partition(MARK)[0]
        self._head, self.lead = before.rstrip(" "), before[len(before.rstrip(" ")) :]
        self.options = marked.options  # the template's settings under which it takes a plain answer
        prompt = render_prompt(tokenizer, Chat(question, None, 1, False), self.options)
        if prompt.startswith(before):  # the spaces are the prompt's
            self._head, self.lead = before, ""
        opens = self._head.startswith(prompt) and self._head != prompt
        self.opening = self._after([(prompt, self._head[len(prompt) :])])[0] if opens else []
        self.stops = list(dict.fromkeys([tokenizer.convert_tokens_to_ids(ending.stop), *stop_token_ids(tokenizer)]))

    def ids(self, texts: Sequence[str], after: str | None = None) -> list[list[int]]:
        """The tokens of each text as the whole answer, or as what follows the text `after` in it."""
        if after is None:
            return self._after([(self._head, self.lead + text) for text in texts])
        return self._after([(self._head + self.lead + after, text) for text in texts])

    def _after(self, pairs: list[tuple[str, str]]) -> list[list[int]]:
        rows = [MarkedText(context + text, [(len(context), len(context + text))]) for context, text in pairs]
        return [[token for token in labels if token >= 0] for _, labels in tokenize(self.tokenizer, rows)]

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        try:
            return from_tokenizer(self.tokenizer, eos_token=self.stops)
        except ValueError as error:
            raise MorphError(f"Decoding cannot be held to a schema with this tokenizer: {error}") from error

    @cached_property
    def closers(self) -> dict[str, int]:
        """By their text, the tokens that can bring JSON nearer to its end, the best first."""
        spelled = zip(_CLOSERS, self.ids(_CLOSERS, after="a"), strict=True)
        return {"": self.stops[0]} | {text: ids[0] for text, ids in spelled if len(ids) == 1}


@dataclass
class _Node:
    """A prefix of some labels' tokens."""

    children: dict[int, _Node] = field(default_factory=dict)
    ends: int | None = None  # the label that is complete here
    below: set[int] = field(default_factory=set)  # every label that begins so


def _trie(spellings: list[list[int]]) -> _Node:
    root = _Node(below=set(range(len(spellings))))
    for label, ids in enumerate(spellings):
        node = root
        for token in ids:
            node = node.children.setdefault(token, _Node())
            node.below.add(label)
        if node.ends is not None:
            raise MorphError("Two labels have the same tokens, so the model cannot tell them apart. Rename one.")
        node.ends = label
    return root


class Labels:
    """The answers that a classifier may give, as token tries that all rows share.

    Args:
        names: What the model writes for each label.
        separator: Stands between the labels of one answer. None if there is only ever one.
        alone: The index of a name that no other may join.
    """

    def __init__(
        self, form: AnswerFormat, names: Sequence[str], separator: str | None = None, alone: int | None = None
    ) -> None:
        self.stop, self.alone, self.count = form.stops[0], alone, len(names)
        self.spellings = form.ids(names)
        self.first, self.later = _trie(self.spellings), None
        self.max_tokens = max(map(len, self.spellings)) + 1
        if separator is not None:
            further = form.ids([separator + name for name in names], after="a")
            self.later, self.max_tokens = _trie(further), self.max_tokens + sum(map(len, further))


class LabelConstraint:
    """One row's way through `labels`. At each step the probabilities are renormalized over the allowed tokens.

    Attributes:
        chosen: The indices of the labels that are complete.
        log_prob: The log-probability of the answer among all allowed answers.
    """

    def __init__(self, labels: Labels, excluded: int | None = None) -> None:
        self.labels, self.node, self.log_prob = labels, labels.first, 0.0
        self.chosen: list[int] = []
        self._excluded = set() if excluded is None else {excluded}

    @property
    def complete(self) -> bool:
        return bool(self.chosen)

    @property
    def log_odds(self) -> float:
        log_prob = min(self.log_prob, -1e-15)
        return log_prob - math.log(-math.expm1(log_prob))

    def _options(self) -> dict[int, tuple[_Node | None, int | None]]:
        """By token: the node that it leads to, None for the end; and the label that it shows to be complete."""
        node, labels, used = self.node, self.labels, {*self.chosen, *self._excluded}
        if self.chosen and labels.alone is not None:
            used.add(labels.alone)
        options: dict[int, tuple[_Node | None, int | None]] = {}
        if node.ends is not None and node.ends not in used:
            options[labels.stop] = None, node.ends
            if labels.later and node.ends != labels.alone:
                taken = used | {node.ends, labels.alone}
                options |= {t: (child, node.ends) for t, child in labels.later.children.items() if child.below - taken}
        return options | {token: (child, None) for token, child in node.children.items() if not child.below <= used}

    def restrict(self, logits: Tensor) -> Tensor:
        allowed, restricted = list(self._options()), torch.full_like(logits, -torch.inf)
        restricted[allowed] = logits[allowed]
        return restricted

    def advance(self, token: int, logits: Tensor) -> list[int] | None:
        options = self._options()
        gaps = logits.numpy()[[other for other in options if other != token]].astype(float) - float(logits[token])
        self.log_prob -= float(np.logaddexp.reduce([0.0, *gaps]))
        node, complete = options[token]
        self.chosen += [] if complete is None else [complete]
        if node is None:
            return []
        self.node = node
        if self.labels.later is None and len(left := node.below - self._excluded) == 1:
            self.chosen = list(left)
            return [*self._rest(self.labels.spellings[self.chosen[0]]), self.labels.stop]
        return None

    def _rest(self, spelling: list[int]) -> list[int]:
        """The tokens of `spelling` below the current node."""
        node, depth = self.labels.first, 0
        while node is not self.node:
            node, depth = node.children[spelling[depth]], depth + 1
        return spelling[depth:]


def json_grammar(form: AnswerFormat, schema: JsonDict) -> LLMatcher:
    """A matcher for JSON under `schema`. Each row takes a `deep_copy` of it."""
    body = json.dumps({"x-guidance": _SPACING} | {key: value for key, value in schema.items() if key != "x-guidance"})
    # SentencePiece may add a space of its own to an answer's first token.
    matcher = LLMatcher(form.vocabulary, f'start: " "? body\nbody: %json {body}', log_level=0)
    if matcher.is_error():
        raise MorphError(f"Decoding cannot be held to this schema: {matcher.get_error().splitlines()[0][:300]}")
    return matcher


class JsonConstraint:
    """One row's way through a `json_grammar`.

    Args:
        close_after: After this many tokens, end the JSON as soon as the schema allows.

    Attributes:
        closed_early: Whether that happened.
    """

    def __init__(self, form: AnswerFormat, grammar: LLMatcher, close_after: float = math.inf) -> None:
        self.form, self.matcher, self._left, self.closed_early = form, grammar.deep_copy(), close_after, False

    @property
    def complete(self) -> bool:
        """False also if llguidance gave up, which it does on a schema that takes too much work."""
        return self.matcher.is_accepting() and not self.matcher.is_error()

    def restrict(self, logits: Tensor) -> Tensor:
        bits = np.unpackbits(np.frombuffer(self.matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.zeros(len(logits), bool)
        allowed[: len(bits)] = bits[: len(logits)]
        if self._left <= 0 and (closer := self._closer(allowed)) is not None:
            self.closed_early = self.closed_early or closer not in self.form.stops
            allowed[:] = False
            allowed[closer] = True
        return logits.masked_fill(torch.from_numpy(~allowed), -torch.inf)

    def _closer(self, allowed: np.ndarray) -> int | None:
        """The allowed token that brings the end nearest. Only inside a string are both brackets allowed."""
        possible = {text: token for text, token in self.form.closers.items() if allowed[token]}
        return possible.get('"') if {"}", "]"} <= possible.keys() else next(iter(possible.values()), None)

    def advance(self, token: int, logits: Tensor) -> list[int] | None:
        self._left -= 1
        self.matcher.consume_token(token)
        if token in self.form.stops:  # which is also all that a matcher in error allows
            return []
        return self.form.stops[:1] if self.matcher.is_stopped() else None
