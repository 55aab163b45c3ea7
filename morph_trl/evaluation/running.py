"""Generate on a task's held-out prompts and grade the completions."""

from __future__ import annotations

from dataclasses import asdict, replace
from os import PathLike

from morph_trl.evaluation.completions import Decoding, Sample, complete, reopen_reasoning, with_template
from morph_trl.evaluation.grading import grade, source_columns, summarise
from morph_trl.evaluation.hooks import (
    NO_OPTIONS,
    Ablations,
    EvaluationFeature,
    FeatureOptions,
    Scorer,
    Tools,
    evaluation_features,
    feature_names,
    model_inputs,
)
from morph_trl.evaluation.measures import VERIFIER
from morph_trl.evaluation.ranks import shard_and_gather, shard_rank
from morph_trl.evaluation.results import Evaluation
from morph_trl.evaluation.selection import limit_rows
from morph_trl.evaluation.translation import truncate_sources
from morph_trl.fastpath.sampler import sampler_for
from morph_trl.tasks.base import Task
from morph_trl.tasks.table import TableTask
from morph_trl.tasks.translation import Translation
from morph_trl.utils.types import EvalRows, Model, Row, Tokenizer


def evaluate(
    model: Model,
    tokenizer: Tokenizer,
    task: Task,
    rows: EvalRows | None = None,
    *,
    limit: int | None = None,
    sample: int | None = None,
    metric: str | None = None,
    samples: int = 1,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 64,
    seed: int = 0,
    verifier: str | PathLike[str] | None = None,
    tools: Tools = None,
    max_tool_calls: int | None = None,
    ablations: Ablations = None,
    num_beams: int = 1,
) -> Evaluation:
    """Generate completions for a task's prompts and grade them.

    Args:
        model: The model, with or without an adapter.
        tokenizer: Its tokenizer. Without a chat template, the task's template is used.
        task: Provides the prompts, the grader and the metrics.
        rows: The rows to evaluate on. Defaults to the task's test split.
        limit: Use only the first `limit` rows.
        sample: Use only this many rows, drawn with `seed`.
        metric: The headline metric, on which comparisons conclude. Defaults to the task's first.
        samples: Completions per prompt. More than one adds pass@k and the majority vote.
        temperature: Defaults to 0 (greedy) for one sample, and to 1 for several.
        max_new_tokens: Defaults to the task's.
        batch_size: The most rows to generate at once.
        seed: The sampling seed. The global random state is left unchanged.
        verifier: A saved model whose verifier scores each sample for best-of-n. Defaults to the model's own, if any.
        tools: The functions that the model may call. Defaults to the calculator, where a row offers it.
        max_tool_calls: The most tool calls in one answer. Defaults to 10.
        ablations: For a latent model: "zero", "swap" or numbers of latents to evaluate again with, or "none".
            Defaults to zero, swap and half as many latents.
        num_beams: Above 1, the width of a beam search, in place of greedy decoding.

    Returns:
        The graded rows, and their metrics with 95% intervals.
    """
    if isinstance(task, TableTask) and not task.pattern and (task.data or task.test_data):
        task.rows("test")  # which settles its labels or schema, and its token budget
    decoding = Decoding.of(task, samples, temperature, max_new_tokens, batch_size, seed, num_beams)
    options = FeatureOptions(verifier, ablations, tools, max_tool_calls)
    features = evaluation_features(feature_names(options, model=model), options)
    selected = limit_rows(task.rows("test") if rows is None else rows, limit, sample, seed)
    tokenizer = with_template(tokenizer, task.template)
    for feature in features:
        feature.check(())
    evaluation = _evaluate_once(model, tokenizer, task, selected, decoding, options)
    for feature in features:
        feature.extend_rows(model, tokenizer, evaluation.rows)
    evaluation = evaluation.with_headline(metric)

    def rerun(most_tokens: int | None = None) -> Evaluation:
        shorter, plain = decoding.within(most_tokens), replace(options, verifier=None)
        return _evaluate_once(model, tokenizer, task, selected, shorter, plain)

    for feature in features:
        feature.after_evaluation(model, evaluation, rerun)
    return evaluation


def _evaluate_once(
    model: Model, tokenizer: Tokenizer, task: Task, rows: list[Row], decoding: Decoding, options: FeatureOptions
) -> Evaluation:
    settings = asdict(decoding)
    cut = truncate_sources(tokenizer, rows, task.max_source_tokens) if isinstance(task, Translation) else {}
    inputs = [cut.get(index, row) for index, row in enumerate(rows)]
    graded = generate_and_grade(model, tokenizer, task, inputs, decoding, "Evaluating", options)
    if scorer := load_verifier(model, tokenizer, options):
        settings["verifier"] = str(options.verifier or "the model's own")
        for row, probability in zip(graded, shard_and_gather(scorer, graded), strict=True):
            row[VERIFIER] = probability
    if isinstance(task, Translation):
        settings["max_source_tokens"] = task.max_source_tokens
        for row in graded:  # `compare` pairs rows by prompt, and another tokenizer would truncate elsewhere
            row |= {"prompt": rows[row["prompt_id"]]["prompt"], "source_cut": row["prompt_id"] in cut}
    return summarise(task, graded, settings)


def load_verifier(model: Model, tokenizer: Tokenizer, options: FeatureOptions = NO_OPTIONS) -> Scorer | None:
    """The verifier that `options` names, or else the model's own, if it has one."""
    features = evaluation_features(feature_names(options, model=model), options)
    return next(filter(None, (feature.load_verifier(model, tokenizer) for feature in features)), None)


def generate_samples(
    model: Model,
    tokenizer: Tokenizer,
    task: Task,
    rows: list[Row],
    decoding: Decoding,
    progress: str | None,
    features: list[EvaluationFeature],
) -> list[Sample]:
    """Every sample, grouped by row. The `features` have prepared `rows`."""
    if isinstance(task, TableTask):
        from morph_trl.evaluation.answers import answerer_for, with_fitted_prompts

        inputs = model_inputs(model, tokenizer, with_fitted_prompts(tokenizer, task, rows), features)
        return answerer_for(tokenizer, task).generate(sampler_for(model), inputs, decoding, progress)
    inputs, n = model_inputs(model, tokenizer, rows, features), decoding.samples
    generated = (feature.generate(model, tokenizer, task, inputs, decoding, progress) for feature in features)
    samples = next(filter(None, generated), None)
    samples = samples or list(map(Sample, *complete(model, tokenizer, inputs, decoding, progress)))
    for place, row in enumerate(inputs):
        reopen_reasoning(tokenizer, row, samples[place * n : (place + 1) * n])
    return samples


def generate_and_grade(
    model: Model,
    tokenizer: Tokenizer,
    task: Task,
    rows: list[Row],
    decoding: Decoding,
    progress: str | None = None,
    options: FeatureOptions = NO_OPTIONS,
) -> list[Row]:
    """A graded row for each sample, with its row's index as `prompt_id`. A row's own `completion` becomes `gold`."""
    if rank := shard_rank():  # with one seed, every rank would draw the same random numbers
        decoding, progress = decoding.with_derived_seed(rank), None

    def run_shard(indices: list[int]) -> list[list[Row]]:
        shard, n = [rows[index] for index in indices], decoding.samples
        features = evaluation_features(feature_names(options, tokenizer=tokenizer, task=task, rows=shard), options)
        for feature in features:
            shard = feature.prepare_rows(tokenizer, task, shard)
        samples = generate_samples(model, tokenizer, task, shard, decoding, progress, features)
        texts, finished = [sample.text for sample in samples], [sample.finished for sample in samples]
        graded = grade(task, [row for row in shard for _ in range(n)], texts, finished, votes=n > 1)
        groups: list[list[Row]] = [[] for _ in shard]
        for number, (row, sample) in enumerate(zip(graded, samples, strict=True)):
            place = number // n
            row |= sample.columns | {"metrics": row["metrics"] | sample.metrics}
            for feature in features:
                feature.annotate(row, place)
            groups[place].append({**source_columns(shard[place]), "prompt_id": indices[place], **row})
        return groups

    return [row for group in shard_and_gather(run_shard, range(len(rows))) for row in group]
