"""Sample a task's training prompts, grade the samples, and write preference pairs, SFT rows or labelled answers."""

from __future__ import annotations

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from math import ceil
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.hooks import attached_digests
from morph_trl.evaluation.completions import Decoding, with_template
from morph_trl.evaluation.files import json_lines
from morph_trl.evaluation.hooks import evaluation_features, feature_names
from morph_trl.evaluation.journal import COUNTS, FORMATS, Journal
from morph_trl.evaluation.ranks import broadcast_from_main, shard_and_gather, shard_count
from morph_trl.evaluation.running import generate_and_grade
from morph_trl.evaluation.selection import limit_rows
from morph_trl.fastpath.sampler import keeping_packed_weights
from morph_trl.rewards.completions import strip_reasoning
from morph_trl.rewards.signal import CHECKED_PROMPTS, Signal
from morph_trl.tasks.base import Task
from morph_trl.utils.digests import digest
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import logger
from morph_trl.utils.ranks import is_main_process
from morph_trl.utils.types import EvalRows, JsonDict, Model, Row, Tokenizer


class Miner:
    """A resumable mining job. Construction validates the settings, data and output; `run` takes the model.

    Args:
        task: Provides the training prompts and the grader.
        output: The JSONL file to write. `<output>.progress` records the progress.
        rows: The prompts, in place of the task's training split.
        model_id: Identifies the weights. A job does not resume under another id.
        samples: Completions per prompt.
        limit: Use only the first `limit` prompts.
        sample: Use only this many prompts, drawn with `seed`.
        min_gap: The smallest reward difference of a preference pair.
        format: "dpo" for best-against-worst pairs, "sft" for correct completions, or "labelled" for a verifier.
        temperature: Defaults to 0 (greedy) for one sample, and to 1 for several.
        max_new_tokens: Defaults to the task's.
        batch_size: The most completions to generate at once.
        seed: The sampling seed.
        keep_unfinished: Accept a truncated completion as a good answer.
    """

    def __init__(
        self,
        task: Task,
        output: str | Path,
        rows: EvalRows | None = None,
        *,
        model_id: str,
        samples: int = 8,
        limit: int | None = None,
        sample: int | None = None,
        min_gap: float = 0.0,
        format: str = "dpo",
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        batch_size: int = 64,
        seed: int = 0,
        keep_unfinished: bool = False,
    ) -> None:
        if format not in FORMATS:
            raise unknown("format", format, FORMATS)
        if format == "dpo" and samples < 2:
            raise MorphError(f"A pair needs at least 2 samples of a prompt, not {samples}.")
        if not min_gap >= 0:
            raise MorphError(f"min_gap must be 0 or more, not {min_gap}.")
        if format != "dpo" and min_gap:
            raise MorphError(f"min_gap is for pairs, and the {format} format has none. Leave it out.")
        self.task, self.format, self.min_gap, self.keep_unfinished = task, format, min_gap, keep_unfinished
        self.decoding = Decoding.of(task, samples, temperature, max_new_tokens, batch_size, seed)
        rows = limit_rows(task.rows("train") if rows is None else rows, limit, sample, seed)
        size = max(1, batch_size // samples)
        self.batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        attached = "".join(value for row in rows for value in attached_digests(row)).encode()
        settings = {
            "model": model_id,
            "task": task.name,
            "task_options": _grading_options(task),
            "prompts": len(rows),
            "data": digest(json_lines(rows) + attached)[:16],
            "format": format,
            "min_gap": min_gap,
            "keep_unfinished": keep_unfinished,
        }
        settings |= asdict(self.decoding)
        self.warnings: list[str] = []
        self._checked: dict[int, list[Row]] = {}  # the graded samples of the batches that `check` has drawn
        self.journal = broadcast_from_main(lambda: Journal(output, settings))  # other machines may not see the output

    @property
    def complete(self) -> bool:
        return len(self.journal.batches) == len(self.batches)

    def check(self, model: Model, tokenizer: Tokenizer) -> Signal:
        """Log whether the first prompts' samples give anything to learn from. `run` uses those samples."""
        tokenizer, n = self._templated(tokenizer), self.decoding.samples
        indices = range(len(self.batches))[: ceil(CHECKED_PROMPTS / len(self.batches[0]))]
        rows = [row for index in indices for row in self.batches[index]]
        with self._sampling(model):
            batches = shard_and_gather(lambda own: [self._sample(model, tokenizer, index) for index in own], indices)
            decoding = replace(self.decoding, samples=1, temperature=0)
            greedy = generate_and_grade(model, tokenizer, self.task, rows, decoding)
        self._checked = dict(zip(indices, batches, strict=True))
        sampled = [sample for batch in batches for sample in batch]
        scores, greedy_scores = (list(map(self._usable_score, side)) for side in (sampled, greedy))
        groups = [scores[start : start + n] for start in range(0, len(scores), n)]
        signal = Signal.of(groups, greedy_scores, sum(not sample["finished"] for sample in sampled) / len(sampled))
        self.warnings = signal.log("max_new_tokens", needs_contrast=self.format == "dpo")
        return signal

    def _templated(self, tokenizer: Tokenizer) -> Tokenizer:
        return with_template(tokenizer, self.task.template)

    def _sampling(self, model: Model) -> AbstractContextManager[None]:
        return keeping_packed_weights(model, len(self.batches[0]) * self.decoding.samples)

    def _usable_score(self, sample: Row) -> float | None:
        """Pairs are chosen by reward. The other formats need a right answer that is finished."""
        if self.format == "dpo" or sample["solved"] is None:
            return sample["score"] if self.format == "dpo" else None
        return float(sample["solved"] and (sample["finished"] or self.keep_unfinished))

    def run(self, model: Model, tokenizer: Tokenizer) -> dict[str, int]:
        """Mine the batches that are left, and return the counts of the whole output. A finished job needs no model."""
        done = len(self.journal.batches)
        if done:
            logger.info(f"{self.journal.counts['prompts']:,} prompts are mined already; continuing after them.")
        if not self.complete:
            tokenizer = self._templated(tokenizer)
        self.journal.open()
        total, width, hidden = len(self.batches), shard_count(), None if is_main_process() else True
        with (
            tqdm(desc="Mining", total=total, initial=done, unit="batch", disable=hidden) as bar,
            nullcontext() if self.complete else self._sampling(model),
        ):
            # One batch per rank at a time, so the journal's order does not depend on the world size.
            for start in range(done, total, width):
                indices = range(start, min(start + width, total))
                for batch in shard_and_gather(
                    lambda own: [self._mine_batch(model, tokenizer, i) for i in own], indices
                ):
                    self.journal.add(*batch)
                    bar.update()
        counts = {name: self.journal.counts[name] for name in COUNTS}
        if counts["unfinished_kept"]:
            logger.warning(f"{counts['unfinished_kept']:,} rows teach a cut-off completion as a finished answer.")
        if not counts["written"]:
            reasons = "; ".join(f"{count:,} {COUNTS[name]}" for name, count in counts.items() if count)
            logger.warning(f"No row was written ({reasons}). Try more samples or a larger max_new_tokens.")
        elif self.format == "labelled" and counts["wrong"] in (0, counts["written"]):
            verdict = "wrong" if counts["wrong"] else "right"
            logger.warning(f"Every answer is {verdict}, and a verifier needs both kinds. Try more samples or prompts.")
        return counts

    def _sample(self, model: Model, tokenizer: Tokenizer, index: int) -> list[Row]:
        # Each batch has its own seed, so its samples do not depend on the resume point or on the rank.
        decoding = self.decoding.with_derived_seed(index)
        return generate_and_grade(model, tokenizer, self.task, self.batches[index], decoding)

    def _mine_batch(self, model: Model, tokenizer: Tokenizer, index: int) -> tuple[list[Row], Counter[str]]:
        prompts, n = self.batches[index], self.decoding.samples
        graded = self._checked.pop(index, None) or self._sample(model, tokenizer, index)
        rows, counts = [], Counter(prompts=len(prompts), samples=len(graded))
        for start in range(0, len(graded), n):
            rows += self._select(graded[start : start + n], counts)
        counts["written"] = len(rows)
        return rows, counts

    def _select(self, samples: list[Row], counts: Counter[str]) -> list[Row]:
        """The training rows that one prompt's samples give. What is left out is added to `counts`."""
        judged = [sample for sample in samples if sample["score" if self.format == "dpo" else "solved"] is not None]
        usable = [sample for sample in judged if _has_content(sample)]
        counts["unjudged"] += len(samples) - len(judged)
        counts["empty"] += len(judged) - len(usable)
        counts["unfinished"] += sum(not sample["finished"] for sample in samples)
        # Training appends EOS to an answer, so a truncated one would teach stopping mid-sentence.
        good = [sample for sample in usable if sample["finished"] or self.keep_unfinished]
        if self.format == "labelled":
            return self._label(usable, counts)
        if self.format == "sft":
            good = [sample for sample in good if sample["solved"]]
        if not good:
            counts["no_candidate"] += 1
            return []
        if self.format == "sft":
            distinct = list({_dedup_key(sample): sample for sample in good}.values())
            counts["duplicates"] += len(good) - len(distinct)
            counts["unfinished_kept"] += sum(not sample["finished"] for sample in distinct)
            return [_training_row(completion=sample) for sample in distinct]
        best = max(good, key=lambda sample: (sample["score"], sample["finished"]))
        others = [sample for sample in usable if sample["completion"] != best["completion"]]
        worst = min(others, key=lambda sample: sample["score"], default=best)
        # Rounded, so that 1.2 - 1.0 meets a minimum of 0.2.
        gap = round(best["score"] - worst["score"], 9)
        if gap <= 0 or gap < self.min_gap:
            counts["small_gap"] += 1
            return []
        counts["unfinished_kept"] += not best["finished"]
        scores = {"score_chosen": best["score"], "score_rejected": worst["score"]}
        pair = _training_row(chosen=best, rejected=worst) | scores
        for feature in evaluation_features(feature_names(rows=[best])):
            pair = feature.wrap_pair(pair, best)
        return [pair]

    def _label(self, usable: list[Row], counts: Counter[str]) -> list[Row]:
        """Each distinct sample with its label. SFT also trains on the correct ones, so those must be finished."""
        kept = [sample for sample in usable if sample["finished"] or self.keep_unfinished or not sample["solved"]]
        distinct = list({_dedup_key(sample): sample for sample in kept}.values())
        counts["unfinished_right"] += len(usable) - len(kept)
        counts["duplicates"] += len(kept) - len(distinct)
        counts["wrong"] += sum(not sample["solved"] for sample in distinct)
        counts["unfinished_kept"] += sum(sample["solved"] and not sample["finished"] for sample in distinct)
        return [_training_row(completion=sample) | {"label": sample["solved"]} for sample in distinct]


def mine(model: Model, tokenizer: Tokenizer, task: Task, output: str | Path, **settings: Any) -> dict[str, int]:
    """Sample a task's training prompts, and write training rows to `output`. An interrupted job resumes.

    Under `across_ranks` the ranks share the work. Otherwise only rank 0 mines, and the others return `{}` at once.
    They must wait for rank 0 before they read `output`.

    Args:
        model: The model to sample from.
        tokenizer: Its tokenizer.
        task: Provides the training prompts and the grader.
        output: The JSONL file to write.
        **settings: The keyword arguments of `Miner`. `model_id` is required, and must change when the weights do.

    Returns:
        The counts of prompts, samples and written rows, and of what was left out, by reason.
    """
    return Miner(task, output, **settings).run(model, tokenizer) if is_main_process() or shard_count() > 1 else {}


def _has_content(sample: Row) -> bool:
    """Truncated reasoning can be a rejected answer. A finished sample needs text after its reasoning."""
    return bool(strip_reasoning(sample["completion"]) if sample["finished"] else sample["completion"])


def _dedup_key(sample: Row) -> str:
    return repr(sample.get("tool_turns", sample["completion"]))


def _training_row(**answers: Row) -> Row:
    source = next(iter(answers.values()))
    kept = ("prompt", "tools", "chat_template_kwargs", "skill_token", *ATTACHMENTS)
    row: Row = {name: source[name] for name in kept if name in source}
    for name, sample in answers.items():
        text = sample["completion"]
        row[name] = text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
        row[name] = sample.get("tool_turns", row[name])  # or the row would teach the answer without its calls
    return row


def _grading_options(task: Task) -> JsonDict:
    """The task's plain settings, such as the version of its reward. Its data is compared by content instead."""
    return {
        name: value
        for name, value in sorted(vars(task).items())
        if isinstance(value, str | int | float) and name not in ("data", "test_data") and not name.startswith("_")
    }
