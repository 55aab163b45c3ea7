"""Rewards for a text that must use given words."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any
from unicodedata import normalize

from morph_trl.rewards.completions import Completion, rows_of

FINISH_BONUS = 0.2
FREE_MENTIONS = 2
MENTION_PENALTY = 0.1

Keywords = str | Sequence[str] | None


def words_of(text: str, apostrophes: bool = False) -> list[str]:
    """The runs of Unicode letters in the lower-cased text. With `apostrophes`, one counts as a letter."""
    # NFC, because a combining accent is no letter and would split its word.
    text = normalize("NFC", text.lower()).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    is_letter = (lambda char: char.isalpha() or char == "'") if apostrophes else str.isalpha
    return ["".join(run) for letters, run in groupby(text, is_letter) if letters]


def keyword_list(keywords: Keywords) -> list[str]:
    """Keywords from a list, or from one string that has commas or spaces between them."""
    return re.findall(r"[^,\s]+", keywords) if isinstance(keywords, str) else list(keywords or [])


def mentions(text: str, keywords: Keywords) -> list[int]:
    """How often each distinct keyword occurs as a whole word. One of several words, like "ice cream", is a phrase."""
    words = words_of(text)
    phrases = [phrase for phrase in dict.fromkeys(tuple(words_of(k or "")) for k in keyword_list(keywords)) if phrase]
    counts = {size: Counter(_ngrams(words, size)) for size in set(map(len, phrases))}
    return [counts[len(phrase)][phrase] for phrase in phrases]


def hit_rate(counts: Sequence[int]) -> float:
    """The share of keywords present, from their `mentions`."""
    return sum(count > 0 for count in counts) / len(counts)


def repeated_trigram_rate(text: str) -> float:
    """1 - distinct/all word trigrams; 0 for a text with none."""
    trigrams = _ngrams(words_of(text, apostrophes=True), 3)
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def keyword_reward(
    completions: Sequence[Completion], words: Sequence[Keywords], finished: Sequence[bool] | None = None, **_: Any
) -> list[float | None]:
    """The share of keywords present, + 0.2 if the completion finished. None for a row with no keywords."""
    return [
        hit_rate(counts) + FINISH_BONUS * bool(ended) if (counts := mentions(text, keywords)) else None
        for text, keywords, ended in rows_of(completions, words=words, finished=finished)
    ]


def keyword_reward_v2(
    completions: Sequence[Completion], words: Sequence[Keywords], finished: Sequence[bool] | None = None, **_: Any
) -> list[float | None]:
    """`keyword_reward`, - 0.1 for each mention of a keyword beyond its second, - the repeated-trigram rate."""
    rewards = keyword_reward(completions, words, finished)
    return [
        None if reward is None else reward - _stuffing(text, keywords) - repeated_trigram_rate(text)
        for reward, (text, keywords) in zip(rewards, rows_of(completions, words=words), strict=True)
    ]


def _stuffing(text: str, keywords: Keywords) -> float:
    return MENTION_PENALTY * sum(max(0, count - FREE_MENTIONS) for count in mentions(text, keywords))


def _ngrams(words: list[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
