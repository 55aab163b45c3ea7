"""Decides which components a dataset can train, and marks its tokenized rows for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from datasets import Dataset

from morph_trl.data.attachments import ASKING, ATTACHMENTS, DOCUMENT
from morph_trl.data.masks import IGNORE
from morph_trl.data.settings import Settings, form_of
from morph_trl.data.summary import STREAM_SAMPLE
from morph_trl.data.templates import first_rows
from morph_trl.feature import Components, Rows
from morph_trl.features.components import steps
from morph_trl.features.components.config import component_configs
from morph_trl.features.components.marks import RIGHT, SAME_SKILL, UNJUDGED, WRONG, is_marked, last_answer, marked
from morph_trl.features.components.registry import COMPONENTS
from morph_trl.features.components.skill_module import SkillModuleConfig
from morph_trl.methods import METHODS, Method
from morph_trl.utils.types import Row

_VERDICT_COLUMNS = ("label", "correct")
_MISSING_REASONS = {
    "skills": "no row has a `skill_token`",
    "verdicts": "it learns in SFT, from both right and wrong answers, labelled in `label` or `correct`",
    "prompts": "the rows have no prompt apart from what is trained",
} | {column: f"no row has `{column}`" for column in ATTACHMENTS}


def trainable_components(
    dataset: Rows, method: str = "sft", components: object = None, settings: Settings | None = None
) -> tuple[Components, dict[str, str]]:
    """Find the components that a dataset can train.

    Args:
        dataset: The rows before tokenization. Of a stream, only the first are read.
        method: The trainer's name, such as "sft".
        components: The candidates, in any form that `MorphConfig` takes. By default, the ten text components and
            those whose column the dataset has.
        settings: How the rows will be tokenized.

    Returns:
        The configs of those that it can train, and for each other one the reason. A `skill_module` that names no
        skills gets the dataset's.
    """
    if components is None:
        columns = {name: own.config_class.learns_from for name, own in COMPONENTS.items()}
        components = [name for name, c in columns.items() if c not in ATTACHMENTS or has_column(dataset, c)]
    configs = component_configs(components)
    has: dict[str, Callable[[], object]] = {
        "skills": lambda: skills_in(dataset),
        "verdicts": lambda: METHODS[method].supervised and _has_both_verdicts(dataset),
        "prompts": lambda: not METHODS[method].supervised or _has_prompts(first_rows(dataset), settings or Settings()),
    } | {column: partial(has_column, dataset, column) for column in ATTACHMENTS}
    needs = {name: config.learns_from for name, config in configs.items() if config.learns_from}
    left_out = {name: _MISSING_REASONS[need] for name, need in needs.items() if not has[need]()}
    for name, config in configs.items():
        if config.serves and (configs.keys() - left_out.keys()).isdisjoint(config.serves):
            left_out[name] = "the components that it serves are left out"
    rows = dataset.with_format(None) if isinstance(dataset, Dataset) else first_rows(dataset, STREAM_SAMPLE)
    kept = {name: config.fitted(rows) for name, config in configs.items() if name not in left_out}
    if "skill_module" in kept and not kept["skill_module"].skills:
        kept["skill_module"] = replace(kept["skill_module"], skills=skills_in(dataset))
    return kept, left_out


def add_held_out_skills(kept: Components, asked: Components, held_out: Iterable[Rows]) -> list[str]:
    """If the skills in `kept` came from the training rows, add those of `held_out`. Return notes for the log."""
    if "skill_module" not in kept or asked["skill_module"].skills:
        return []
    trained = kept["skill_module"].skills
    others = sorted({skill for rows in held_out for skill in skills_in(rows)} - set(trained))
    kept["skill_module"] = replace(kept["skill_module"], skills=(*trained, *others))
    return [f"the skill {skill!r} is in held-out rows only, so skill_module does not learn it" for skill in others]


def skills_in(dataset: Rows) -> tuple[str, ...]:
    return tuple(sorted({str(skill) for skill in column_values(dataset, "skill_token") if skill not in (None, "")}))


def has_column(dataset: Rows, column: str) -> bool:
    """Whether some row has a value in `column`. A `document` counts only in rows that have a question."""
    if column == DOCUMENT and not any(name in row for row in first_rows(dataset, 1) for name in ASKING):
        return False
    return any(column_values(dataset, column))


def column_values(dataset: Rows, column: str) -> Iterable[object]:
    if isinstance(dataset, Dataset):
        return dataset.with_format(None)[column] if column in dataset.column_names else []
    return [row.get(column) for row in first_rows(dataset, STREAM_SAMPLE)]


def _has_both_verdicts(dataset: Rows) -> bool:
    values = (value for column in _VERDICT_COLUMNS for value in column_values(dataset, column))
    return {value for value in values if isinstance(value, bool)} == {True, False}


def _has_prompts(rows: list[Row], settings: Settings) -> bool:
    form = form_of(rows[0], "sft", settings.dataset_text_field) if rows else "text"
    if form == "tokens":
        masks = [row[key] for row in rows for key in ("completion_mask", "assistant_masks") if row.get(key)]
        return any(0 in mask[1:] for mask in masks) or any(IGNORE in (row.get("labels") or [])[1:] for row in rows)
    return form != "text" and settings.completion_only_loss is not False


def data_overrides(configs: Components, method: Method) -> dict[str, object]:
    """Return the `Settings` fields that make tokenization keep the columns and rows that the components need."""
    verifies = "verifier" in configs and method.supervised
    carried = ("skill_token",) * ("skill_module" in configs) + _VERDICT_COLUMNS * verifies
    return {
        "carried": carried + (steps.COLUMN,) * (steps.learns_steps(configs) and method.supervised),
        "keep_wrong": verifies,
    }


def mark_rows(prepared: Rows, configs: Components, method: Method) -> Rows:
    """Mark the ids of rows tokenized under `data_overrides`, and mask the labels of answers labelled wrong."""
    skills = configs.get("skill_module")
    for skill in skills_in(prepared) if skills and isinstance(prepared, Dataset) else ():
        configs["skill_module"].number(skill)  # refuses an unknown one
    if method.generates or not any(config.learns_from for config in configs.values()):
        return prepared  # GRPO's prompts are marked when they are tokenized
    return prepared.map(_mark_example if method.supervised else _mark_pair, fn_kwargs={"skills": skills})


def shuffled_examples(prepared: Rows, seed: int) -> Iterator[Row]:
    """The `input_ids` and `labels` of SFT's examples, unpacked, in a random order. A stream gives some of its first."""
    pool = prepared.with_format(None) if isinstance(prepared, Dataset) else first_rows(prepared, STREAM_SAMPLE)
    for row in (pool[int(index)] for index in np.random.default_rng(seed).permutation(len(pool))):
        for start, stop in _example_spans(row):
            yield {key: row[key][start:stop] for key in ("input_ids", "labels")}


def _example_spans(row: Row) -> Iterable[tuple[int, int]]:
    """The start and stop of each example in a row, which may be packed."""
    return pairwise(np.cumsum([0, *(row.get("seq_lengths") or [len(row["labels"])])]))


def _skill(row: Row, skills: SkillModuleConfig | None) -> int:
    return skills.number(row.get("skill_token")) if skills else SAME_SKILL


def _mark_example(row: Row, skills: SkillModuleConfig | None) -> dict[str, Sequence[int]]:
    if is_marked(row["input_ids"]):  # a trainer's own `train_dataset`, passed in again
        return {"input_ids": row["input_ids"], "labels": row["labels"]}
    verdicts = [row.get(column) for column in _VERDICT_COLUMNS]
    verdict = WRONG if any(v is False for v in verdicts) else RIGHT if any(v is True for v in verdicts) else UNJUDGED
    ids, labels = [], row["labels"]
    for start, stop in _example_spans(row):
        ids += marked(row["input_ids"][start:stop], last_answer(labels[start:stop]), _skill(row, skills), verdict)
    return {"input_ids": ids, "labels": [IGNORE] * len(labels) if verdict == WRONG else labels}


def _mark_pair(row: Row, skills: SkillModuleConfig | None) -> dict[str, Sequence[int]]:
    # The answers get the skill too: TRL's collator may cut the whole prompt off.
    skill, end = _skill(row, skills), len(row["prompt_ids"])
    answers = {side: marked(row[side], range(0), skill) for side in ("chosen_ids", "rejected_ids")}
    return {"prompt_ids": marked(row["prompt_ids"], range(end, end), skill), **answers}
