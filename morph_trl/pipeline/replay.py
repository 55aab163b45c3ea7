"""`replay`: the starting model's own answers to general prompts, mixed into SFT to hold drift down.

They are sampled at temperature 1, so that training on them pulls towards the starting model's own distribution.
"""

from itertools import cycle, islice
from random import Random

from datasets import Dataset, concatenate_datasets

from morph_trl.data.general_prompts import replay_prompts
from morph_trl.data.templates import columns_of
from morph_trl.evaluation.completions import Decoding, complete
from morph_trl.stage.hooks import Inputs
from morph_trl.stage.options import Stage
from morph_trl.tasks.base import turn
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Model, Row

_TOKENS, _BATCH = 96, 64


def check_replay(stage: Stage, inputs: Inputs) -> None:
    """Refuse a stage to which chat rows cannot be added."""
    reasons = {
        "is a share of the training rows, above 0 and at most 1": not 0 < (stage.data.replay or 0) <= 1,
        "is for plain SFT, with no components": not stage.method.supervised or inputs.features or inputs.components,
        "needs a pretrained model": stage.model.architecture,
        "cannot be added to a stream": not isinstance(inputs.train, Dataset),
        "runs in one process": stage.args.world_size > 1,
        "needs prompts and answers under a chat template": inputs.template == "none"
        or {"messages", "completion"}.isdisjoint(columns_of(inputs.train)),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise MorphError(f"`replay` {reason}.")


def with_replay(stage: Stage, inputs: Inputs, model: Model) -> Dataset:
    """The training rows, and then the replayed ones. `model` is the starting one, so a resumed run gets the same."""
    train, prompts = inputs.train, replay_prompts()
    wanted, found = max(round((stage.data.replay or 0) * len(train)), 1), list[Row]()
    Random(stage.args.seed).shuffle(prompts)
    logger.info(f"Replay: sampling {min(wanted, len(prompts)):,} answers to general prompts from the starting model.")
    for start in range(0, len(prompts), _BATCH):
        rows = prompts[start : start + _BATCH]
        decoding = Decoding(1, 1.0, _TOKENS, _BATCH, stage.args.seed).with_derived_seed(start)
        answers = zip(rows, *complete(model, inputs.tokenizer, rows, decoding), strict=True)
        # Training closes an answer with the stop token, so a cut-off one would teach stopping mid-sentence.
        found += [_like(train[0], row, text) for row, text, finished in answers if finished and text.strip()]
        if len(found) >= wanted or not found:
            break
    if not found:
        raise MorphError(f"`replay` needs a chat model, and this one finished no answer within {_TOKENS} tokens.")
    logger.info(f"Replay: added {wanted:,} rows, of {min(len(found), wanted):,} answers.")
    return concatenate_datasets([train, Dataset.from_list(list(islice(cycle(found), wanted)), train.features)])


def _like(example: Row, row: Row, answer: str) -> Row:
    """The prompt of `row` and its `answer`, in the columns of `example`."""
    if "completion" not in example:
        return dict.fromkeys(example) | {"messages": [*row["prompt"], *turn("assistant", answer)]}
    plain = {"prompt": row["prompt"][0]["content"], "completion": answer}
    chat = {"prompt": row["prompt"], "completion": turn("assistant", answer)}
    return dict.fromkeys(example) | {name: (plain if isinstance(example[name], str) else chat)[name] for name in plain}
