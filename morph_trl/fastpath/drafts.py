"""Prompt lookup decoding (Saxena, 2023): guess that text which has begun to repeat will go on repeating."""

import numpy as np

# A step over this many tokens costs about twice a step over one. All rows' drafts and own tokens fit in it.
STEP_TOKENS = 8


def look_up(tokens: np.ndarray, limit: int) -> list[int]:
    """At most `limit` tokens: what followed the longest earlier occurrence of the end of `tokens`.

    A longer match is likelier to continue, so a match of n tokens drafts n - 1. Of equal matches the latest is used.
    What followed it is repeated if it is shorter than that, as in a loop.
    """
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while matched <= limit:
        longer = ends[ends >= matched]
        longer = longer[tokens[longer - matched] == tokens[-1 - matched]] if len(longer) else longer
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return np.resize(tokens[ends[-1] + 1 :], matched - 1).tolist() if len(ends) else []


def accepted(draft: list[int], drawn: list[int]) -> list[int]:
    """The tokens to keep of those `drawn` after each prefix of `draft`: up to the first that differs from it.

    Each was drawn from the model's own distribution given the ones before, so drafts never change what is sampled.
    """
    agreed = next((i for i, (guess, token) in enumerate(zip(draft, drawn, strict=False)) if guess != token), len(draft))
    return drawn[: agreed + 1]
