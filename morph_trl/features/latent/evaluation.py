"""Latents in `eval` and `chat`: as text, and ablated by zeroing them, swapping them or changing their number."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from statistics import fmean

import torch
from datasets import Dataset
from torch import Tensor

from morph_trl.evaluation.completions import prompt_ids
from morph_trl.evaluation.conversation import Conversation
from morph_trl.evaluation.hooks import Ablations, ChatFeature, EvaluationFeature, FeatureOptions
from morph_trl.evaluation.ranks import all_gather
from morph_trl.evaluation.results import Evaluation, compare
from morph_trl.features.latent.loop import MOST_LATENTS, LatentLoop, saved_loop
from morph_trl.features.latent.rows import Worked, as_answered
from morph_trl.features.latent.thoughts import decode_latents
from morph_trl.features.latent.wiring import latent_loop
from morph_trl.rewards.completions import text_of
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Model, Row, Tokenizer

_REPLACING = {"zero": "zeroed", "swap": "swapped between rows"}


class LatentEvaluation(EvaluationFeature):
    def __init__(self, options: FeatureOptions) -> None:
        super().__init__(options)
        self.ablations = read_ablations(options.ablations)

    def check(self, paths: Sequence[str]) -> None:
        if paths and self.ablations and not any(map(saved_loop, paths)):
            raise MorphError(
                f"--ablations needs a model that `morph-trl latent` has trained, and {paths[-1]} is not one."
            )

    def prepare_dataset(self, dataset: Dataset, record: JsonDict) -> Dataset:
        return as_answered(dataset, record.get("settings", {}))

    def extend_rows(self, model: Model, tokenizer: Tokenizer, graded: list[Row]) -> None:
        """`latent_steps` has each latent as text. `step_accuracy` is the share of a row's own steps that they equal."""
        answered = [row for row in graded if row["finished"] is not None]
        has_decoder = (loop := latent_loop(model)) is not None and loop.decoder is not None
        prompts = [prompt_ids(tokenizer, row) for row in answered if has_decoder]
        for row, texts in zip(answered, decode_latents(model, tokenizer, prompts), strict=False):
            steps = Worked.of(text_of(row.get("gold") or "").strip()).latent_steps(len(texts))
            right = [text == step for text, step in zip(texts, steps, strict=True) if step]
            row["latent_steps"] = texts
            row["metrics"] |= {"step_accuracy": fmean(right)} if right else {}

    def after_evaluation(self, model: Model, evaluation: Evaluation, rerun: Callable[..., Evaluation]) -> None:
        """Record each ablation's headline metric and paired difference, and a verdict, in `evaluation.latents`."""
        if (loop := latent_loop(model)) is None or not loop.num_latents:
            if self.ablations:
                logger.warning("This model runs no latents, so there are none to ablate.")
            return
        names = ["zero", "swap", str(loop.num_latents // 2)] if self.ablations is None else self.ablations
        metric = next((name for name in evaluation.metrics if name != "step_accuracy"), "loss")  # reruns lack that
        if names and metric == "loss":
            logger.warning("No answer could be judged, so the latents are not ablated.")
        elif results := _run_ablations(loop, names, rerun, evaluation):
            entries = {
                name: result.metrics[metric] | {"difference": compare(evaluation, result)[metric]}
                for name, result in results.items()
            }
            evaluation.latents = {"num_latents": loop.num_latents, "metric": metric, "ablations": entries}
            evaluation.latents |= _verdict(metric, evaluation.metrics[metric]["value"], entries)
            if evaluation.latents["used"] is False:
                logger.warning(evaluation.latents["verdict"])


class LatentChat(ChatFeature):
    def __init__(self, chat: Conversation) -> None:
        super().__init__(chat)
        if loop := saved_loop(chat.path):
            chat.extra_positions += loop.num_latents
            chat.keeps_history = False
            if chat.has_turns:
                logger.info(f"The model takes {loop.num_latents} latent steps, and answers each line alone.")

    def reasoning(self, model: Model, prompt_ids: list[int]) -> str:
        decoded = decode_latents(model, self.chat.tokenizer, [prompt_ids])
        return "".join(f"latent {place}: {text!r}\n" for texts in decoded for place, text in enumerate(texts, 1))


def read_ablations(value: Ablations) -> list[str] | None:
    """The `ablations` option as a list of zero, swap and numbers of latents. None selects the default ones."""
    if value is None:
        return None
    names = [str(name) for name in (value if isinstance(value, list | tuple) else [value])]
    if names in (["none"], ["False"]):  # YAML reads `no` as false
        return []
    known = {*_REPLACING, *map(str, range(MOST_LATENTS + 1))}
    if invalid := next((name for name in names if name not in known), None):
        raise MorphError(
            f"`ablations` takes zero, swap and numbers up to {MOST_LATENTS}, or none alone; not {invalid!r}."
        )
    return list(dict.fromkeys(names))


def _run_ablations(
    loop: LatentLoop, names: list[str], rerun: Callable[..., Evaluation], intact: Evaluation
) -> dict[str, Evaluation]:
    count, results = loop.num_latents, {}
    latents: dict[tuple[int, ...], Tensor] = {}

    def zero(prompts: list[tuple[int, ...]], batch: Tensor) -> Tensor:
        latents.update(zip(prompts, batch.cpu(), strict=True))
        return torch.zeros_like(batch)

    def swap(prompts: list[tuple[int, ...]], batch: Tensor) -> Tensor:
        return torch.stack([donors[prompt] for prompt in prompts]).to(batch.device)

    if not _REPLACING.keys().isdisjoint(names):  # this run also collects the latents to swap
        # After zeros a model may never stop. No answer has more tokens than bytes. Without `swap`, `zero` gives the
        # verdict, and a longer answer must have its chance.
        longest = max(len(row["completion"].encode()) for row in intact.rows)
        with _patched_loop(loop, count, zero):
            results["zero"] = rerun(2 * longest + 8 if "swap" in names else None)
    for shard in all_gather(dict(latents)):  # each process has seen its own rows only
        latents.update(shard)
    # Shuffle over all prompts: a batch holds similar ones, whose first latents may be equal.
    order = Random(intact.settings.get("seed", 0)).sample(sorted(latents), len(latents))
    donors = {prompt: latents[order[place - 1]] for place, prompt in enumerate(order)}
    for name in names:
        if name == "swap" and len(donors) < 2:
            logger.warning("With one prompt there is no other row to swap latents with.")
        elif name != "zero":
            with _patched_loop(loop, count, swap) if name == "swap" else _patched_loop(loop, int(name), None):
                results[name] = rerun()
    return {name: results[name] for name in names if name in results}


@contextmanager
def _patched_loop(loop: LatentLoop, num_latents: int, replacement: Callable[..., Tensor] | None) -> Iterator[None]:
    before = loop.num_latents, loop.replacement
    loop.num_latents, loop.replacement = num_latents, replacement
    try:
        yield
    finally:
        loop.num_latents, loop.replacement = before


def _verdict(metric: str, value: float, entries: JsonDict) -> JsonDict:
    """The swap decides: zeros are out of distribution, and can hurt even a model that ignores its latents."""
    falls = {name: entries[name]["difference"]["direction"] == "lower" for name in _REPLACING if name in entries}
    if not falls:
        return {"used": None, "verdict": "To tell whether the model uses its latents, ablate with zero and swap."}
    used = falls.get("swap", falls.get("zero"))
    change = entries["swap" if "swap" in falls else "zero"]["difference"]
    if not used and change["value"] < 0 and (change["low"] is None or change["low"] < -value / 2):
        verdict = f"{change['prompts']:,} prompts are too few to tell whether the model uses its latents."
        return {"used": None, "verdict": f"{verdict} The {metric} falls without them, but that could be noise."}
    ways = " or ".join(_REPLACING[name] for name, fell in falls.items() if fell == used)
    if used:
        verdict = f"The model uses its latents: {metric} falls by more than noise when they are {ways}."
    else:
        verdict = f"The model is not using its latents: {metric} does not fall by more than noise when they are {ways}."
        if not value:
            verdict += " It is zero already, so it could not."
        elif falls.get("zero"):
            verdict += " It falls when they are zeroed, so the model needs them there, but not for what they hold."
    return {"used": used, "verdict": verdict}


def ablation_rows(report: JsonDict) -> list[tuple[str, JsonDict]]:
    """A label for each of a report's ablations, and its entry."""
    return [
        (_REPLACING.get(name) or f"{name} in place of {report['num_latents']}", entry)
        for name, entry in report["ablations"].items()
    ]
