"""`replay`: the starting model's own answers to general prompts, mixed into SFT to hold drift down.

They are sampled at temperature 1, so that training on them pulls towards the starting model's own distribution.
"""

from itertools import cycle, islice
from random import Random

from datasets import Dataset, concatenate_datasets

from morph_trl.data.general_prompts import replay_prompts
from morph_trl.data.templates import columns_of, template_name
from morph_trl.evaluation.completions import Decoding, complete
from morph_trl.models.loading import load_tokenizer
from morph_trl.stage.hooks import Inputs
from morph_trl.stage.options import Stage
from morph_trl.tasks.base import turn
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Model, Row

_TOKENS, _BATCH = 96, 64
_OPTIONS = "chat_template_kwargs"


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
    source, trusted = stage.model.model_name_or_path, stage.args.trust_remote_code
    start = load_tokenizer(source, trust_remote_code=trusted, revision=stage.model.model_revision)
    if template_name(start) != template_name(inputs.tokenizer) or len(start) != len(inputs.tokenizer):
        raise MorphError("`replay` needs a chat model that keeps its own template and vocabulary.")
    inputs.unmeasured.append("the rows that `replay` adds, and most of the time to sample them")


def with_replay(stage: Stage, inputs: Inputs, model: Model) -> Dataset:
    """The training rows, and then the replayed ones. `model` is the starting one, so a resumed run gets the same."""
    train, prompts = inputs.train, replay_prompts()
    wanted, found = max(round((stage.data.replay or 0) * len(train)), 1), list[Row]()
    example = train[0]
    if options := example.get(_OPTIONS):  # those that all rows share are saved with the template, so they must stay so
        prompts = [row | {_OPTIONS: options} for row in prompts]
    Random(stage.args.seed).shuffle(prompts)
    logger.info(f"Replay: sampling {min(wanted, len(prompts)):,} answers to general prompts from the starting model.")
    for start in range(0, len(prompts), _BATCH):
        rows = prompts[start : start + _BATCH]
        decoding = Decoding(1, 1.0, _TOKENS, _BATCH, stage.args.seed).with_derived_seed(start)
        answers = zip(rows, *complete(model, inputs.tokenizer, rows, decoding), strict=True)
        # Training closes an answer with the stop token, so a cut-off one would teach stopping mid-sentence.
        found += [_like(example, row, text) for row, text, finished in answers if finished and text.strip()]
        if len(found) >= wanted or not found:
            break
    if not found:
        raise MorphError(f"`replay` needs a chat model, and this one finished no answer within {_TOKENS} tokens.")
    logger.info(f"Replay: added {wanted:,} rows, of {min(len(found), wanted):,} answers.")
    return concatenate_datasets([train, Dataset.from_list(list(islice(cycle(found), wanted)), train.features)])


def _like(example: Row, row: Row, answer: str) -> Row:
    """The prompt of `row` and its `answer`, in the columns of `example`."""
    others = {name: cell if name == _OPTIONS else None for name, cell in example.items()}
    if "completion" not in example:
        return others | {"messages": [*row["prompt"], *turn("assistant", answer)]}
    plain = {"prompt": row["prompt"][0]["content"], "completion": answer}
    chat = {"prompt": row["prompt"], "completion": turn("assistant", answer)}
    return others | {name: (plain if isinstance(example[name], str) else chat)[name] for name in plain}
