"""Forgetting: how far a trained model has moved from its base, on general prompts.

The base samples an answer to each. How much less likely the trained model finds it, per token, estimates the KL
divergence from the base. Only those tokens are kept, so the two models are never in memory together.
"""

import numpy as np

from morph_trl.data.general_prompts import drift_prompts
from morph_trl.data.masks import IGNORE
from morph_trl.data.templates import stop_token_ids
from morph_trl.evaluation.completions import Decoding, complete, context_length, generate_ids, prompt_ids
from morph_trl.evaluation.intervals import interval
from morph_trl.fastpath.scoring import sequence_log_probs
from morph_trl.utils.logging import logger, printable, with_interval
from morph_trl.utils.types import JsonDict, Model, Tokenizer

_TOKENS, _SHOWN = 32, 3


class Drift:
    """Give the base to `record`, and then the trained model to `measure`. `tokenizer` prompts both."""

    def __init__(self, tokenizer: Tokenizer, batch_size: int) -> None:
        self.tokenizer, self.rows, self.result = tokenizer, drift_prompts(), JsonDict()
        self.sampled, self.greedy = (Decoding(1, temperature, _TOKENS, batch_size, 0) for temperature in (1.0, 0.0))
        self.prompts = [prompt_ids(tokenizer, row) for row in self.rows]
        self.sequences: list[dict[str, list[int]]] = []

    def _fits(self, model: Model) -> bool:
        context = context_length(model)
        return not context or max(map(len, self.prompts)) + _TOKENS <= context

    def record(self, base: Model) -> None:
        if not self._fits(base):
            logger.info("Drift is not measured: the general prompts do not fit the model's context.")
            return
        answers = generate_ids(base, self.tokenizer, self.rows, self.sampled, stop_token_ids(self.tokenizer))
        self.sequences = [
            {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer}
            for prompt, answer in zip(self.prompts, answers, strict=True)
        ]
        self.tokens, self.log_probs = np.array(list(map(len, answers))), sequence_log_probs(base, self.sequences)
        self.answers = complete(base, self.tokenizer, self.rows, self.greedy)[0]

    def measure(self, model: Model) -> None:
        """Set `result`: the mean over the prompts, in nats a token, and those that changed most."""
        if not self.sequences:
            return
        largest_id = max(max(row["input_ids"]) for row in self.sequences)
        if not self._fits(model) or largest_id >= model.config.get_text_config().vocab_size:
            logger.info("Drift is not measured: the first model's answers do not fit the second.")
            return
        each = (np.array(self.log_probs) - sequence_log_probs(model, self.sequences)) / self.tokens
        if not np.isfinite(each).all():
            logger.warning("Drift is not measured: a log-probability is not finite.")
            return
        most = np.argsort(-each, kind="stable")[:_SHOWN]
        after = complete(model, self.tokenizer, [self.rows[i] for i in most], self.greedy)[0]
        changed = [
            {"prompt": self.rows[i]["prompt"][0]["content"], "drift": each[i], "before": self.answers[i], "after": text}
            for i, text in zip(most, after, strict=True)
        ]
        self.result = interval(float(each.mean()), each, None) | {"prompts": len(each), "changed_most": changed}


def drift_lines(entry: JsonDict) -> list[str]:
    lines = [f"Drift from the first model on {entry['prompts']} general prompts: {with_interval(entry)} nats a token."]
    for row in entry["changed_most"] if entry["low"] > 0 else ():
        lines += [f"  {row['prompt']}", *(f"    {side + ':':8}{row[side]!r:.100}" for side in ("before", "after"))]
    return list(map(printable, lines))
