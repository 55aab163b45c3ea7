"""Labels for a scratchpad with `target: steps`. A row spells its positions out, by repeating the prompt's last token.

ids     3 + 5 - 2 + 1 = = = 7        steps: ["8", "6"]
labels  . . . . . . . . 8 6 7
"""

from transformers import PreTrainedTokenizerBase

from morph_trl.data.masks import IGNORE, encode
from morph_trl.feature import Components
from morph_trl.features.components.marks import PROMPT_END
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Row

COLUMN = "steps"


def learns_steps(components: Components) -> bool:
    return "scratchpad" in components and components["scratchpad"].target == "steps"


def step_tokens(steps: object, positions: int, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens of one row's `steps`. Raises if the scratchpad cannot learn them."""
    if isinstance(steps, str) and steps.lstrip().startswith("["):
        raise MorphError(
            f"`steps` is the text {steps!r}, whose brackets would be trained. Give a list, as JSON Lines can."
        )
    texts = [str(step) for step in (steps if isinstance(steps, list) else [steps]) if step is not None]
    tokens = [token for own in encode(tokenizer, texts) for token in own]
    if len(tokens) > positions:
        raise MorphError(
            f"The `steps` {steps!r} are {len(tokens)} tokens, and the scratchpad has {positions} positions. "
            "Raise its `positions`, or keep only each step's result."
        )
    return tokens


def with_step_labels(row: Row, positions: int, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    """Spell out the scratchpad of a marked row. One without steps, a prompt or a trained answer stays as it is."""
    ids, labels = list(row["input_ids"]), list(row["labels"])
    tokens = step_tokens(row.get(COLUMN), positions, tokenizer)
    ends = [place for place, token in enumerate(ids) if PROMPT_END.get(token)]
    if tokens and len(ends) == 1 and ends[0] and labels[start := ends[0] + 1] != IGNORE:
        ids[start:start] = [ids[ends[0]]] * positions
        labels[start:start] = tokens + [IGNORE] * (positions - len(tokens))
    return {"input_ids": ids, "labels": labels}
