"""Mining with no task: a teacher, local or behind an endpoint, answers a file of prompts."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.evaluation.endpoint import Endpoint, RequestRejected
from morph_trl.evaluation.grading import grade, source_columns
from morph_trl.evaluation.mining import Miner
from morph_trl.evaluation.prompting import Ungraded
from morph_trl.rewards.completions import Completion
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Model, Row, Tokenizer

API_KEY = "TEACHER_API_KEY"


class Trusted(Ungraded):
    """Takes every answer as right."""

    name = "teacher"

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        return [1.0] * len(completions)


class EndpointMiner(Miner):
    """Asks `model` at `url`, and so `run` takes None for the model and its tokenizer."""

    def __init__(self, task: Task, output: str | Path, rows: list[Row], url: str, model: str, **settings: Any) -> None:
        self.endpoint = Endpoint(url, model, os.environ.get(API_KEY))
        others = ("tools", "chat_template_kwargs", *ATTACHMENTS)
        if unsent := next((name for row in rows for name in others if row.get(name)), None):
            raise MorphError(f"The rows have `{unsent}`, and only their messages would be sent to an endpoint.")
        self._limit = settings.get("max_new_tokens")  # without one, the server's own holds
        super().__init__(task, output, rows, model_id=f"{self.endpoint.url} {model} {self._limit}", **settings)

    def _templated(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer

    def _sampling(self, model: Model) -> AbstractContextManager[None]:
        return nullcontext()

    def _sample(self, model: Model, tokenizer: Tokenizer, index: int) -> list[Row]:
        decoding = self.decoding.with_derived_seed(index)
        rows = [row for row in self.batches[index] for _ in range(decoding.samples)]
        settings: JsonDict = {"temperature": decoding.temperature}
        settings |= {"max_completion_tokens": self._limit} if self._limit else {}
        seeds = (
            {"seed": (decoding.seed + place) % 2**31} if decoding.temperature else {} for place in range(len(rows))
        )
        requests = [{"messages": row["prompt"], **settings, **seed} for row, seed in zip(rows, seeds, strict=True)]
        answers = list(self.endpoint.answers(requests))
        rejected = [(row, x) for row, x in zip(rows, answers, strict=True) if isinstance(x, RequestRejected)]
        if len(rejected) == len(rows) and not self.journal.counts["written"]:  # the settings, rather than a prompt
            raise rejected[0][1]
        for row, error in rejected:
            logger.warning(f"The prompt {row['prompt'][-1]['content']!r:.80} counts as answered with nothing: {error}")
        usable = (("", True) if isinstance(answer, RequestRejected) else answer for answer in answers)
        texts, finished = map(list, zip(*usable, strict=True))
        graded = grade(self.task, rows, [text.strip() for text in texts], finished)
        return [source_columns(row) | own for row, own in zip(rows, graded, strict=True)]
