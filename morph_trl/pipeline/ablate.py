"""`ablate`: evaluate a saved model as it is, and again with each of its components switched off."""

import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from morph_trl.evaluation.completions import model_prompts, with_template
from morph_trl.evaluation.files import check_output, json_lines, write_output
from morph_trl.evaluation.hooks import model_inputs
from morph_trl.evaluation.intervals import interval, paired_interval
from morph_trl.evaluation.results import compare, lower_is_better
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.feature import FUNCTIONS
from morph_trl.models.architectures import position_limit
from morph_trl.models.saved import saved_components
from morph_trl.pipeline.evaluate import EvalRequest, load_for_evaluation, prepare_evaluation
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Model, Tokenizer

TIMED_PROMPTS, TIMED_TOKENS = 8, 16


def ablate_saved(request: EvalRequest, only: list[str] | None = None) -> JsonDict:
    """The model's metrics and decoding time, and both without each component, with the paired differences."""
    (path,), options = request.models, request.task_options
    request.tokenizer(path)  # refuses a path that has no model
    if not (components := list(saved_components(path))):
        raise MorphError(f"{path} has no components to switch off. `morph-trl eval` compares it with its base.")
    if strangers := [name for name in only or () if name not in components]:
        raise unknown("component of this model", strangers[0], components)
    if request.output:
        check_output(request.output, [path, request.verifier, options.get("data"), options.get("test_data")])
    evaluator, _ = prepare_evaluation(replace(request, skip_base=True))
    model, tokenizer = load_for_evaluation(path, request)
    prompting = with_template(tokenizer, evaluator.task.template if evaluator.task else None)
    timed = evaluator.rows[:TIMED_PROMPTS] or [{"prompt": "The"}] * TIMED_PROMPTS  # plain text has no prompts

    names, evaluations = list(dict.fromkeys(only or components)), {}
    rounds: dict[str | None, list[np.ndarray]] = defaultdict(list)
    for name in (None, *names, *reversed(names), None):  # timed there and back, so that no place in the order gains
        with resolve_name(FUNCTIONS["switched_off"])(model, name) if name else nullcontext():
            if name not in evaluations:
                logger.info(f"Evaluating without {name}" if name else f"Evaluating {path}")
                evaluations[name] = evaluator.run(model, tokenizer)
            rounds[name].append(_milliseconds(model, prompting, timed))

    whole, times = evaluations[None], np.minimum(*rounds[None])
    result = {"model": path, **whole.to_json(), "ms_per_token": interval(times.mean(), times, None), "without": {}}
    rows: list[JsonDict] = [row | {"without": {}} for row in whole.rows]
    for name in names:
        evaluation, own = evaluations[name], np.minimum(*rounds[name])
        difference = compare(whole, evaluation)
        result["without"][name] = {
            "metrics": evaluation.metrics,
            "difference": difference,
            "ms_per_token": interval(own.mean(), own, None),
            "ms_difference": paired_interval((own - times).mean(), own - times, None),
            "verdict": _verdict(name, difference),
        }
        for row, other in zip(rows, evaluation.rows, strict=True):
            row["without"][name] = {key: other[key] for key in ("completion", "score", "finished", "metrics")}
    if request.output:
        write_output(request.output, json_lines(rows))
    return result


def _milliseconds(model: Model, tokenizer: Tokenizer, rows: list[JsonDict]) -> np.ndarray:
    """For each of a few prompts alone, its pass and a fixed number of steps, over that number."""
    prompts = model_prompts(model, tokenizer, model_inputs(model, tokenizer, rows))
    limit = position_limit(model.config)
    tokens = max(1, min(TIMED_TOKENS, (limit - max(map(len, prompts))) // 2)) if limit else TIMED_TOKENS
    sampler, times = Sampler(model, drafts=False, usual_rows=1), []
    for prompt in (prompts[0], *prompts):  # the first call also packs the weights
        start = time.perf_counter()
        sampler.generate([prompt], Sampling(tokens, ()))
        times.append(1000 * (time.perf_counter() - start) / tokens)
    return np.array(times[1:])


def _verdict(component: str, difference: dict[str, JsonDict]) -> str:
    """By the headline metric. A verifier changes no answer, so it is judged by its own."""
    if component == "verifier":
        if "verifier_auc" not in difference:
            return "not measured"
        difference = {"verifier_auc": difference["verifier_auc"]}
    name, entry = next(iter(difference.items()), ("", {"direction": "unclear"}))
    if entry["direction"] == "unclear":
        return "no clear effect"
    return "hurts" if (entry["direction"] == "higher") != lower_is_better(name) else "helps"
