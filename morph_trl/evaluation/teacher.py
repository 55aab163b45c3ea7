"""Mining with no task: a teacher, local or behind an endpoint, answers a file of prompts."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.evaluation.endpoint import Endpoint
from morph_trl.evaluation.grading import grade, source_columns
from morph_trl.evaluation.mining import Miner
from morph_trl.evaluation.prompting import Ungraded
from morph_trl.rewards.completions import Completion
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import MorphError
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
        if unsent := next((name for row in rows for name in ("tools", *ATTACHMENTS) if row.get(name)), None):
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
        texts, finished = map(list, zip(*self.endpoint.answers(requests), strict=True))
        graded = grade(self.task, rows, [text.strip() for text in texts], finished)
        return [source_columns(row) | own for row, own in zip(rows, graded, strict=True)]
