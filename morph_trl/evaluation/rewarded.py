"""Evaluation by GRPO's reward functions, for prompts that have no task and need no answers."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Any

from transformers import TrainerState

from morph_trl.data.chat import as_messages
from morph_trl.data.hooks import normalize_row
from morph_trl.data.templates import wraps_prompts
from morph_trl.rewards.completions import Completion
from morph_trl.rewards.registry import check_arguments, get_reward
from morph_trl.tasks.base import Metrics, Task, turn
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Row, Tokenizer


class Rewarded(Task):
    """A task whose reward is the sum of the functions `names`. They are called as GRPO calls them.

    `tokenizer` and `template` are those of training.
    """

    name = "rewards"
    grades_reasoning = True

    def __init__(self, rows: list[Row], names: Sequence[str], tokenizer: Tokenizer, template: str | None) -> None:
        rows = list(map(normalize_row, rows))
        if "prompt" not in rows[0]:
            raise MorphError(f"`reward_funcs` needs rows with a prompt, but the columns are: {', '.join(rows[0])}.")
        wrap = wraps_prompts(rows, tokenizer, template)
        self._rows = [row | {"prompt": as_messages(row["prompt"], "user")} if wrap else row for row in rows]
        self.functions, self.tokenizer = {name: get_reward(name) for name in names}, tokenizer
        for name, function in self.functions.items():
            check_arguments(name, function, rows[0])
        self._last: tuple[Sequence[Completion], Metrics] = (), {}

    def rows(self, split: str = "test") -> list[Row]:
        return self._rows

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        return self.metrics(completions, **columns)["reward"]

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        """`reward`, and with several functions each one's own. A function runs once for each list of completions."""
        if self._last[0] is not completions:
            each = self._call(completions, columns)
            judged = ([value for value in row if value is not None] for row in zip(*each.values(), strict=True))
            total: Metrics = {"reward": [sum(row) if row else None for row in judged]}
            self._last = completions, total | (each if len(each) > 1 else {})
        return self._last[1]

    def _call(self, completions: Sequence[Completion], columns: Row) -> Metrics:
        texts, stop = list(map(str, completions)), [self.tokenizer.eos_token_id]
        ids = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        arguments = {name: values for name, values in columns.items() if name != "prompt"} | {
            "completions": [
                text if isinstance(prompt, str) else turn("assistant", text)
                for prompt, text in zip(columns["prompts"], texts, strict=True)
            ],
            "completion_ids": [own + stop * ended for own, ended in zip(ids, columns["finished"], strict=True)],
            "trainer_state": TrainerState(),
            **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
        }
        each: Metrics = {}
        for name, function in self.functions.items():
            values = function(**arguments)
            each[name] = list(asyncio.run(values) if inspect.iscoroutine(values) else values)
            if len(each[name]) != len(texts):
                raise MorphError(f"The reward {name!r} gave {len(each[name])} values for {len(texts)} completions.")
        return each
