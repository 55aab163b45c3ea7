"""Evaluation with no task: held-out loss on a user's own rows, and exact match and chrF against their answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from statistics import median
from typing import Any

from sacrebleu.metrics import CHRF

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.chat import as_messages, template_kwargs
from morph_trl.data.examples import RowEncoder, row_hash
from morph_trl.data.hooks import normalize_row
from morph_trl.data.masks import IGNORE, encode
from morph_trl.data.settings import Settings
from morph_trl.data.summary import PHRASES
from morph_trl.data.templates import TEMPLATES, apply_template, is_named, wraps_prompts
from morph_trl.evaluation.completions import Decoding, context_length, with_template, with_trained_defaults
from morph_trl.evaluation.grading import warn_of_missing_answers
from morph_trl.evaluation.hooks import (
    NO_OPTIONS,
    Ablations,
    FeatureOptions,
    evaluation_features,
    feature_names,
    model_inputs,
)
from morph_trl.evaluation.measures import VERIFIER
from morph_trl.evaluation.preferences import Loss, match_rivals, preference_metrics
from morph_trl.evaluation.ranks import shard_and_gather
from morph_trl.evaluation.results import Evaluation
from morph_trl.evaluation.running import generate_and_grade, load_verifier
from morph_trl.evaluation.selection import limit_rows
from morph_trl.fastpath.sampling import mixed_dtype_autocast, non_finite_error
from morph_trl.fastpath.scoring import sequence_log_probs
from morph_trl.rewards.completions import Completion, answer_of, text_of
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import EvalRows, Model, Row, Tokenizer

MAX_NEW_TOKENS_CAP = 1024
_SHORT_ANSWER = 8  # tokens


class References(Task):
    """A task that grades against a dataset's own answers. `tokenizer` and `template` are those of training.

    Attributes:
        examples: The rows in SFT's format, for the loss.
        questions: For each example, the `prompt` and `reference` of its last answer; None if it has no answer in text.
        rivals: By an example's index, a worse answer in the same format: a pair's rejected side, or a row labelled bad.
        labelled: The answers that have a correctness label, for a verifier to score.
        metric_names: `exact_match` and `chrf`, the headline first.
    """

    name = "references"

    def __init__(
        self,
        dataset: EvalRows | None,
        tokenizer: Tokenizer,
        template: str | None = None,
        limit: int | None = None,
        options: FeatureOptions = NO_OPTIONS,
    ) -> None:
        if dataset is None:
            raise MorphError("Evaluation needs a task, or held-out rows with answers.")
        rows = [normalize_row(row) for row in limit_rows(dataset, limit)]
        good = [row for row in rows if _label(row) is not False]
        if not good:
            raise MorphError("Every row's answer is labelled as bad, so there is nothing to compare with.")
        if len(good) < len(rows):
            logger.info(f"{len(rows) - len(good):,} rows whose answer is labelled as bad are not used as references.")
        self.trained_tokenizer, self.named_template = tokenizer, template if is_named(template) else None
        if self.named_template and apply_template(deepcopy(tokenizer), self.named_template, conversational=True):
            raise MorphError(
                f"The model lacks the tokens of the template {template!r}. Give the one it was trained with."
            )
        wrap = wraps_prompts(good, tokenizer, template)
        self.options, self.examples = options, [_sft_example(row, wrap) for row in good]
        features = evaluation_features(feature_names(options, tokenizer=tokenizer, rows=self.examples), options)
        for feature in features:
            self.examples = feature.prepare_rows(tokenizer, self, self.examples)
        self.compared = self._find_pairs(rows, good, wrap)
        answers = list(map(_last_answer, self.examples))
        longest = self._match_training([answer for answer in answers if answer])
        self.questions = [answer and _question(answer) for answer in answers]
        labelled = ((_last_answer(_sft_example(row, wrap)), _label(row)) for row in rows if _label(row) is not None)
        self.labelled = [answer | {"solved": right} for answer, right in labelled if answer]
        self.metric_names = ["exact_match", "chrf"] if self._has_exact_answers() else ["chrf", "exact_match"]
        self.max_new_tokens = min(longest * 3 // 2 + 8, MAX_NEW_TOKENS_CAP)
        for feature in features:
            feature.setup_references(self)

    def _find_pairs(self, rows: list[Row], good: list[Row], wrap: bool) -> dict[int, list[Row]]:
        """By its index, a good example and a worse one. Of conversations, only the last answers are compared."""
        rivals = {index: row | {"chosen": row["rejected"]} for index, row in enumerate(good) if row.get("rejected")}
        rivals = rivals or match_rivals(good, [row for row in rows if _label(row) is False])
        examples = [_sft_example(row, wrap) for row in rivals.values()]
        names = feature_names(self.options, tokenizer=self.trained_tokenizer, rows=examples)
        for feature in evaluation_features(names, self.options) if examples else ():
            examples = feature.prepare_rows(self.trained_tokenizer, self, examples)
        pairs = {
            index: [_last_answer(side) if "messages" in side else side for side in (self.examples[index], rival)]
            for index, rival in zip(rivals, examples, strict=True)
        }
        return {index: [better, worse] for index, (better, worse) in pairs.items() if better and worse}

    def _has_exact_answers(self) -> bool:
        """Whether the answers are short, or come from a small set, as labels do: a near miss is then simply wrong."""
        if not (answers := [row["reference"] for row in self.rows()]):
            return False
        lengths = map(len, self.trained_tokenizer(answers, add_special_tokens=False)["input_ids"])
        return median(lengths) <= _SHORT_ANSWER or 2 * len(set(answers)) <= len(answers)

    def _match_training(self, answers: list[Row]) -> int:
        """Give each row the `chat_template_kwargs` that SFT renders it with, which may set `enable_thinking`.

        Returns the longest answer's length in tokens, with the reasoning and markup that are trained before it.
        """
        if not answers:
            return 0
        encoder = RowEncoder(
            self.prompted(self.trained_tokenizer), "prompt_completion", Settings(max_length=None), wrap=False
        )
        lengths = list(
            map(len, self.trained_tokenizer([answer_of(row["completion"]).strip() for row in answers])["input_ids"])
        )
        for row, example in zip(answers, encoder(answers), strict=True):
            lengths.append(example.trained - 1)  # less the stop token
            if example.options:
                row["chat_template_kwargs"] = template_kwargs(row.get("chat_template_kwargs")) | example.options
        return max(lengths)

    def rows(self, split: str = "test") -> list[Row]:
        return [question for question in self.questions if question]

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        chrf = CHRF()
        pairs = zip(map(text_of, completions), columns["reference"], strict=True)
        return [chrf.sentence_score(completion, [reference]).score for completion, reference in pairs]

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> dict[str, list[float | None]]:
        matches: list[float | None] = [float(match or 0) for match in self.correct(completions, **columns)]
        found = {"chrf": self.reward(completions, **columns), "exact_match": matches}
        return {name: found[name] for name in self.metric_names}

    def correct(self, completions: Sequence[Completion], **columns: Any) -> list[bool | None]:
        pairs = zip(map(text_of, completions), columns["reference"], strict=True)
        return [completion.split() == reference.split() for completion, reference in pairs]

    def vote(self, completions: Sequence[Completion]) -> list[str | None]:
        return [" ".join(text_of(completion).split()) or None for completion in completions]

    def prompted(self, tokenizer: Tokenizer) -> Tokenizer:
        """`tokenizer`, or a copy with a template for these rows and the trained model's default template kwargs."""
        if self.named_template in TEMPLATES and not apply_template(
            copy := deepcopy(tokenizer), self.named_template, True
        ):
            return with_trained_defaults(copy, self.trained_tokenizer)
        tokenizer = with_trained_defaults(tokenizer, self.trained_tokenizer)
        has_turns = any("messages" in example or isinstance(example.get("prompt"), list) for example in self.examples)
        if tokenizer.chat_template or not has_turns:
            return tokenizer
        if self.trained_tokenizer.chat_template and tokenizer.get_vocab() == self.trained_tokenizer.get_vocab():
            # A base model gets the same prompts as the model that was trained from it.
            copy = deepcopy(tokenizer)
            copy.chat_template = self.trained_tokenizer.chat_template
            return copy
        return with_trained_defaults(with_template(tokenizer, None), self.trained_tokenizer)

    def evaluate(
        self,
        model: Model,
        tokenizer: Tokenizer,
        decoding: Decoding,
        loss: bool = True,
        ablations: Ablations = None,
        metric: str | None = None,
    ) -> Evaluation:
        """The loss, exact match and chrF of `model`. `loss=False` skips the loss, which a trainer has already."""
        tokenizer, options = self.prompted(tokenizer), replace(self.options, ablations=ablations)
        evaluation = self._evaluate_once(model, tokenizer, decoding, loss)
        features = evaluation_features(feature_names(options, model=model), options)
        for feature in features:
            feature.extend_rows(model, tokenizer, evaluation.rows)
        evaluation = evaluation.with_headline(metric)

        def rerun(most_tokens: int | None = None) -> Evaluation:
            return self._evaluate_once(model, tokenizer, decoding.within(most_tokens), False)

        for feature in features:
            feature.after_evaluation(model, evaluation, rerun)
        return evaluation

    def _evaluate_once(self, model: Model, tokenizer: Tokenizer, decoding: Decoding, loss: bool) -> Evaluation:
        prompted_ids = [index for index, question in enumerate(self.questions) if question]
        if prompted_ids and (loss_only := len(self.examples) - len(prompted_ids)):
            logger.warning(f"{loss_only:,} rows have no answer in text to compare with; they count only in the loss.")
        losses = self.losses(model, tokenizer) if loss else {}
        rows = (
            generate_and_grade(model, tokenizer, self, self.rows(), decoding, "Evaluating", self.options)
            if prompted_ids
            else []
        )
        warn_of_missing_answers(rows)
        for row in rows:
            row["prompt_id"] = prompted_ids[row["prompt_id"]]
            del row["metrics"]["reward"]
        for index, example in enumerate(self.examples):
            if self.questions[index] is None:
                prompt = example.get("text") or example.get("messages") or example.get("prompt")
                row = {"prompt": prompt, "prompt_id": index, "completion": "", "score": None, "finished": None}
                rows.append(row | {"metrics": dict.fromkeys(self.metric_names if prompted_ids else [])})
        for row in rows if loss else []:
            row["metrics"]["loss"], row["loss_tokens"] = losses.get(row["prompt_id"], (None, 0))
        rows.sort(key=lambda row: row["prompt_id"])
        settings, labelled = asdict(decoding) if prompted_ids else {}, self._score_labelled(model, tokenizer)
        if loss and self.compared:
            better = self._side_losses(model, tokenizer, 0) if "messages" in self.examples[0] else losses
            worse = self._side_losses(model, tokenizer, 1)
            logger.info(f"The preference is measured on {len(self.compared):,} pairs.")
            for row in rows:
                row["metrics"] |= preference_metrics(better.get(row["prompt_id"]), worse.get(row["prompt_id"]))
                row["metrics"]["length"] = (
                    len(encode(tokenizer, [row["completion"]])[0]) if row["finished"] is not None else None
                )
            if not labelled and 2 * len(self.compared) >= len(self.examples):  # a verifier has its own verdict
                settings["metric"] = "preference"
        return Evaluation(rows, settings, labelled)

    def _side_losses(self, model: Model, tokenizer: Tokenizer, side: int) -> dict[int, Loss]:
        found = self.losses(model, tokenizer, [pair[side] for pair in self.compared.values()])
        return {index: found[place] for place, index in enumerate(self.compared) if place in found}

    def _score_labelled(self, model: Model, tokenizer: Tokenizer) -> list[Row]:
        """The labelled answers, right and wrong, as the model's verifier scores them. Empty if it has none."""
        if not self.labelled or (scorer := load_verifier(model, tokenizer)) is None:
            return []
        scores = shard_and_gather(scorer, self.labelled)
        ids: dict[int, int] = {}
        return [
            {
                "prompt_id": ids.setdefault(row_hash([row["prompt"], *map(row.get, ATTACHMENTS)]), len(ids)),
                "solved": row["solved"],
                VERIFIER: score,
            }
            for row, score in zip(self.labelled, scores, strict=True)
        ]

    def losses(self, model: Model, tokenizer: Tokenizer, examples: list[Row] | None = None) -> dict[int, Loss]:
        """By an example's index, the mean loss over the tokens that SFT would train, and their number."""
        examples = examples or self.examples
        form = next((name for name in ("text", "messages") if name in examples[0]), "prompt_completion")
        context = context_length(model)
        encoder = RowEncoder(tokenizer, form, Settings(max_length=context), wrap=False)
        encoded = encoder(model_inputs(model, tokenizer, examples))
        for kind, count in Counter(e.left_out or "cut" for e in encoded if e.left_out or "cut" in e.notes).items():
            fate = "counted as far as they fit" if kind == "cut" else "left out"
            logger.warning(f"In the loss, {fate}: {count:,} rows {PHRASES[kind]} (the model's context: {context}).")
        kept = [index for index, example in enumerate(encoded) if not example.left_out]
        sizes = [sum(label != IGNORE for label in encoded[index].ids["labels"][1:]) for index in kept]

        def compute(places: list[int]) -> list[float]:
            return shard_and_gather(partial(sequence_log_probs, model), [encoded[kept[place]].ids for place in places])

        rows, features = [examples[index] for index in kept], evaluation_features(feature_names(model=model))
        with mixed_dtype_autocast(model):
            totals = next(filter(None, (feature.log_probs(model, rows, compute) for feature in features)), None)
            totals = totals or (compute(list(range(len(kept)))) if kept else [])
        if not all(abs(total) < float("inf") for total in totals):
            raise non_finite_error(model, "loss is")
        return {index: (-total / size, size) for index, total, size in zip(kept, totals, sizes, strict=True) if size}


def _label(row: Row) -> bool | None:
    labels = [value for column in ("label", "correct") if isinstance(value := row.get(column), bool)]
    return all(labels) if labels else None


def _prompt_columns(row: Row) -> Row:
    """The columns that a prompt needs besides its text."""
    short = ("answer",) if row.get("document") else ()  # for `answer_in_prompt`
    names = ("tools", "chat_template_kwargs", "skill_token", *ATTACHMENTS, *short)
    return {name: row[name] for name in names if row.get(name)}


def _sft_example(row: Row, wrap: bool) -> Row:
    """The row in SFT's format. A preference pair gives its chosen side."""
    answer = next((column for column in ("completion", "chosen") if column in row), None)
    if answer and "prompt" in row:
        prompt, completion = row["prompt"], row[answer]
        if wrap or not isinstance(prompt, str) or not isinstance(completion, str):
            prompt, completion = as_messages(prompt or "", "user"), as_messages(completion or "", "assistant")
        return {"prompt": prompt, "completion": completion, **_prompt_columns(row)}
    for column in ("messages", "text", "chosen"):
        if column in row:
            return {"messages" if isinstance(row[column], list) else "text": row[column], **_prompt_columns(row)}
    raise MorphError(f"With no task the rows must hold answers, but the columns are: {', '.join(row)}. Name a task.")


def _last_answer(example: Row) -> Row | None:
    """The example's last answer in text as `completion`, and all before it as `prompt`; None if it has none."""
    if "text" in example:
        return None
    if isinstance(example.get("prompt"), str):
        return dict(example) if example["prompt"] and answer_of(example["completion"]).strip() else None
    before = example.get("prompt", [])
    turns = [*before, *as_messages(example.get("messages") or example.get("completion") or [], "assistant")]
    for place in reversed(range(max(len(before), 1), len(turns))):
        turn = turns[place]
        if turn["role"] == "assistant" and not turn.get("tool_calls") and answer_of([turn]).strip():
            row = {"prompt": turns[:place], "completion": [turn]} | _prompt_columns(example)
            if place > len(before) and turns[place - 1]["role"] == "assistant":  # an earlier answer, not a prefill
                options = template_kwargs(row.get("chat_template_kwargs"))
                row["chat_template_kwargs"] = options | {"continue_final_message": False}
            return row
    return None


def _question(row: Row) -> Row:
    """A row of `_last_answer`, with its answer, without the reasoning, as `reference`."""
    return {"prompt": row["prompt"], "reference": answer_of(row["completion"]).strip()} | _prompt_columns(row)
