"""A stage's tools: what `components: tool_use` does to its rows, and the functions that GRPO's rollouts may call."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset, Features, List, Value

from morph_trl.data.chat import Message, as_messages
from morph_trl.data.layout import ExactJson
from morph_trl.data.templates import first_rows
from morph_trl.errors import MorphError
from morph_trl.pipeline.components import names_tool_use
from morph_trl.pipeline.options import Stage
from morph_trl.tools.calls import CallFormat
from morph_trl.tools.notes import NOTE, account, with_calls
from morph_trl.tools.schemas import calculator_column, has_calculator
from morph_trl.tools.toolbox import Toolbox
from morph_trl.tools.trained import expects_calculator, offered_tools

_ROLES = {"prompt": "user", "completion": "assistant", "messages": "user"}


def with_tool_use(stage: Stage, rows: Any, notes: list[str]) -> Any:
    """`rows`; if the stage names `tool_use`, with their calculator notes as calls. Adds to `notes` for the user."""
    if stage.method == "grpo" or not names_tool_use(stage.model.components):
        return rows
    streamed = not isinstance(rows, Dataset)
    noted = [] if stage.method != "sft" else list(filter(_has_notes, first_rows(rows, 1000) if streamed else rows))
    if not noted:
        if not offered_tools(rows):
            notes.append(
                "the component tool_use is left out: no row has `tools`, or a note such as <<48/2=24>> for SFT"
            )
        return rows
    answers = [_as_calls(row)["completion" if row.get("completion") else "messages"] for row in noted]
    notes.append(f"tool_use: {account(answers)}, in {len(noted):,} {'of the first 1,000 ' if streamed else ''}rows")
    turns = {name: List(ExactJson()) for name in _ROLES if name in noted[0]}
    features = rows.features and Features({**rows.features, **turns, "tools": Value("string")})
    return rows.map(_as_calls, features=features)


def _has_notes(row: dict[str, Any]) -> bool:
    if row.get("tools") or not (answer := row.get("completion") or row.get("messages")):
        return False
    return any(
        turn["role"] == "assistant" and NOTE.search(turn["content"]) for turn in as_messages(answer, "assistant")
    )


def _as_calls(row: dict[str, Any]) -> dict[str, Any]:
    noted = _has_notes(row)
    changed: dict[str, Any] = {"tools": calculator_column() if noted else row.get("tools")}
    for name in (name for name in _ROLES if name in row):
        turns = as_messages(row[name] or [], _ROLES[name])
        changed[name] = [part for turn in turns for part in _split(turn)] if noted and name != "prompt" else turns
    return changed


def _split(turn: Message) -> list[Message]:
    if turn["role"] != "assistant" or "tool_calls" in turn or turn.get("weight") == 0:
        return [turn]
    first, *rest = with_calls(turn["content"])
    return [turn | first, *rest]


def rollout_tools(stage: Stage, rows: Any, tokenizer: Any, template: str) -> list[Callable]:
    """GRPO's `tools`. Unless the stage names them: the calculator, if the rows, the model or `tool_use` ask for it."""
    if stage.method != "grpo":
        if stage.data.tools:
            raise MorphError(
                "`tools` names the functions that GRPO runs. SFT and DPO learn from the calls in their rows, and "
                "`--components tool_use` makes calls of notes such as <<48/2=24>>."
            )
        return []
    toolbox, offered = Toolbox(stage.data.tools), offered_tools(rows)
    if getattr(stage.task, "grades_calls", False):
        if toolbox.chosen:
            raise MorphError(f"The {stage.data.task} task grades calls and runs none. Leave `tools` out.")
        return []
    asked = names_tool_use(stage.model.components) or expects_calculator(tokenizer, stage.task)
    if not toolbox.functions or not (toolbox.chosen or has_calculator(offered) or asked and not offered):
        return []
    if template == "none":
        raise MorphError("Tools need a conversation, and these prompts are raw text. Choose a `template`.")
    return toolbox.for_trl(CallFormat(tokenizer).defused)
