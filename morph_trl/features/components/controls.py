"""The public functions that steer a model's components and read their outputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from morph_trl.data.examples import RowEncoder
from morph_trl.data.settings import Settings
from morph_trl.data.templates import wraps_prompts
from morph_trl.feature import FEATURES
from morph_trl.features.components.active import ActiveComponents, active_components, examples_at
from morph_trl.features.components.base import Readings
from morph_trl.features.components.code_bias import CodeBias
from morph_trl.features.components.marks import ASKED, last_answer, marked
from morph_trl.features.components.verifier import Verifier
from morph_trl.models.common import causal_lm, inference
from morph_trl.models.hardware import oom_advice
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.types import Row

_TOKEN_BUDGET = 2048  # per inference batch, padding included


def component_names(model: nn.Module) -> list[str]:
    """Return the names of the active adapter's components; `[]` for any other model."""
    active = active_components(model)
    return list(active.components) if active else []


def parameter_counts(model: nn.Module) -> dict[str, int]:
    """Count the trainable parameters by component. A latent loop has its own key, and the rest are under "lora"."""
    active, counts = active_components(model), Counter({"lora": 0})
    owners = {id(p): name for name, part in active.components.items() for p in part.parameters()} if active else {}
    modules = {key for name, entry in FEATURES.items() if name != "components" for key in entry.attributes}
    for path, parameter in model.named_parameters():
        if parameter.requires_grad:
            owner = owners.get(id(parameter)) or next((key for key in path.split(".") if key in modules), "lora")
            counts[owner] += parameter.numel()
    return dict(counts)


def read_vocabulary(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> None:
    """Give a new `code_bias` the text of each token. Call it after `get_peft_model`; Morph's trainers do so themselves.

    Args:
        model: A model. A `code_bias` that has a vocabulary keeps it.
        tokenizer: The model's tokenizer.
    """
    for module in model.modules():
        if isinstance(module, CodeBias) and not len(module.vocabulary):
            module.read_vocabulary(tokenizer)


def switched_off(model: nn.Module, *names: str) -> AbstractContextManager[None]:
    """Disable components inside a `with` block. LoRA and the other components stay on.

    Args:
        model: A model with components.
        *names: The components to disable.
    """
    active = _require(model, *names)
    return _override(active, "off", active.controls.off | set(names))


def using_skill(model: nn.Module, skill: str | None) -> AbstractContextManager[None]:
    """Inside a `with` block, give a skill to every row that is not marked with its own.

    Args:
        model: A model with a `skill_module`, or any model if `skill` is None.
        skill: One of the skills that it was trained with, or None for no skill.
    """
    if (active := active_components(model)) is None:
        if skill is not None:
            raise MorphError(f"Unknown skill {skill!r}: the model has no skill_module.")
        return nullcontext()
    active.skill_number(skill)  # refuses an unknown one
    return _override(active, "skill", skill)


def using_iterations(model: nn.Module, count: int) -> AbstractContextManager[None]:
    """Set the reasoner's number of iterations inside a `with` block.

    Args:
        model: A model with a `reasoner`.
        count: The number of iterations. With a `depth_module` it is the maximum.
    """
    if type(count) is not int or count < 1:
        raise MorphError(f"The reasoner's iterations must be a whole number from 1, not {count!r}.")
    return _override(_require(model, "reasoner"), "iterations", count)


def mark(model: nn.Module, prompt: Sequence[int], answer: Sequence[int] = (), skill: str | None = None) -> list[int]:
    """Join a prompt and an answer into ids whose high bits carry the skill and the end of the prompt.

    The model, `generate` and the sampler accept marked ids. A tokenizer does not.

    Args:
        model: A model. One without components gets plain ids.
        prompt: The prompt's token ids. A scratchpad is inserted after them.
        answer: The answer's token ids.
        skill: The row's skill. None defers to `using_skill`.
    """
    active = active_components(model)
    if active is None:
        using_skill(model, skill)  # refuses any skill
        return [*prompt, *answer]
    return [*active.prompt(prompt, skill), *answer]


def token_statistics(model: nn.Module, rows: Sequence[Sequence[int]], batch_size: int = 16) -> list[dict[str, Tensor]]:
    """Run the model and return what its components did at each token.

    Args:
        model: A model with components.
        rows: Token ids, plain or from `mark`.
        batch_size: The most rows per forward pass.

    Returns:
        For each row, tensors [tokens] under keys such as "mod/skipped" and "depth_module/iterations".
    """
    active = _require(model)
    results: list[dict[str, Tensor]] = [{} for _ in rows]
    for members, ids, readings in recorded_passes(model, rows, batch_size):
        for key, values in active.statistics(readings).items():
            for member, own in zip(members, values.view(ids.shape).cpu(), strict=True):
                results[member][key] = own[: len(rows[member])]
    return results


def verifier_probabilities(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[Row],
    template: str | None = None,
    batch_size: int = 16,
) -> list[float]:
    """Return the verifier's probability that each row's completion is correct; 0 for an empty one.

    Args:
        model: A model with a `verifier`.
        tokenizer: The model's tokenizer.
        rows: Each has `prompt` and `completion` as in SFT, or `prompt_ids` and `completion_ids` that include the stop
            token. It may also have a `skill_token`.
        template: The `template` option that the model was trained with.
        batch_size: The most rows per forward pass.
    """
    active, rows = _require(model, "verifier"), list(rows)
    texts = [_text_columns(row, number) for number, row in enumerate(rows, 1) if "completion_ids" not in row]
    wrap = bool(texts) and wraps_prompts(texts, tokenizer, template)
    examples = iter(
        RowEncoder(tokenizer, "prompt_completion", Settings(template, max_length=None), wrap)(texts) if texts else ()
    )
    scored = {}
    for index, row in enumerate(rows):
        if "completion_ids" in row:
            ids = [*row["prompt_ids"], *row["completion_ids"]]
            answer = range(len(row["prompt_ids"]), len(ids))
        elif (example := next(examples)).left_out == "broken":
            raise MorphError(f"Row {index + 1} cannot be verified: {example.notes['broken']}.")
        else:
            ids, answer = example.ids.get("input_ids", []), last_answer(example.ids.get("labels", []))
        skill = row.get("skill_token") if "skill_module" in active.components else None
        if answer:
            scored[index] = marked(ids, answer, active.skill_number(skill), ASKED)
    probabilities, indices, sequences = [0.5 * (i in scored) for i in range(len(rows))], [*scored], [*scored.values()]
    if not isinstance(verifier := active.parts.get("verifier"), Verifier):  # switched off
        return probabilities
    for members, batch, readings in recorded_passes(model, sequences, batch_size):
        positions = [np.arange(len(sequences[member])) + row * batch.shape[1] for row, member in enumerate(members)]
        logits = verifier.logits(readings, examples_at(positions, batch))
        for member, probability in zip(members, logits.sigmoid().tolist(), strict=True):
            probabilities[indices[member]] = probability
    return probabilities


def _text_columns(row: Row, number: int) -> Row:
    if not {"prompt", "completion"} <= row.keys():
        raise MorphError(f"Row {number} needs `prompt` and `completion`, or `prompt_ids` and `completion_ids`.")
    return {key: row[key] for key in ("prompt", "completion", "tools", "chat_template_kwargs") if key in row}


def recorded_passes(
    model: nn.Module, rows: Sequence[Sequence[int]], batch_size: int
) -> Iterator[tuple[list[int], Tensor, Readings]]:
    """Run `rows` in batches of similar length. Yield each batch's indices, padded ids and recorded activations."""
    if not all(map(len, rows)):
        raise MorphError("A row has no tokens.")
    lm = causal_lm(model)
    for members in _batches([len(row) for row in rows], batch_size):
        tensors = [torch.as_tensor(rows[member], device=lm.device) for member in members]
        ids, mask = (pad_sequence(x, batch_first=True) for x in (tensors, [torch.ones_like(t) for t in tensors]))
        readings: Readings = {}
        advice = [f"use shorter rows (this one has {ids.shape[1]:,} tokens)", "load the model with `load_in_4bit`"]
        with oom_advice(advice), inference(model):
            lm.base_model(input_ids=ids, attention_mask=mask, use_cache=False, readings=readings)
        yield members, ids, readings


def _batches(lengths: list[int], batch_size: int) -> list[list[int]]:
    """Group indices by length within the token budget. A longer row is a batch of its own."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or len(batches[-1]) >= min(batch_size, _TOKEN_BUDGET // lengths[index]):
            batches.append([])
        batches[-1].append(index)
    return batches


def _require(model: nn.Module, *names: str) -> ActiveComponents:
    active = active_components(model)
    if active is None:
        raise MorphError("The model has no components, or its adapter is disabled. Train one with a `MorphConfig`.")
    if missing := [name for name in names if name not in active.components]:
        raise unknown("component of this model", missing[0], active.components)
    return active


@contextmanager
def _override(active: ActiveComponents, name: str, value: object) -> Iterator[None]:
    before = getattr(active.controls, name)
    setattr(active.controls, name, value)
    try:
        yield
    finally:
        setattr(active.controls, name, before)
