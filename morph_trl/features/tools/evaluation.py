"""Batched generation with tools: generate a turn for each row, run its calls, and repeat for the rows that called."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from morph_trl.data.chat import as_messages, calls_as_text
from morph_trl.data.templates import text_and_end
from morph_trl.evaluation.completions import (
    BeamSearch,
    Decoding,
    Sample,
    complete,
    context_length,
    generate_ids,
    prompt_ids,
    with_template,
)
from morph_trl.evaluation.conversation import Conversation, TextStream
from morph_trl.evaluation.hooks import ChatFeature, EvaluationFeature, FeatureOptions, Tools
from morph_trl.evaluation.references import References
from morph_trl.features.tools.calls import CallFormat, MalformedCall
from morph_trl.features.tools.exchange import Exchange, tools_for_chat
from morph_trl.features.tools.schemas import read_schemas
from morph_trl.features.tools.toolbox import MAX_TOOL_CALLS, Toolbox
from morph_trl.features.tools.trained import expects_calculator, trained_tools
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger, printable
from morph_trl.utils.types import Message, Model, Row, Tokenizer

CALL_TOKENS = 128  # added to a token budget that was derived from the reference answers alone


class ToolEvaluation(EvaluationFeature):
    def __init__(self, options: FeatureOptions) -> None:
        super().__init__(options)
        self.toolbox = _toolbox(options)

    def prepare_rows(self, tokenizer: Tokenizer, task: Task, rows: list[Row]) -> list[Row]:
        """Fill in the `tools` column, and refuse tools or a chat template that cannot be used."""
        toolbox = self.toolbox
        if getattr(task, "grades_calls", False):
            if toolbox.chosen:
                raise MorphError(
                    f"The {task.name} task grades calls and runs none, so `tools` has no effect. Leave it out."
                )
            CallFormat(tokenizer)
            return rows
        if not toolbox.chosen and expects_calculator(tokenizer, task):
            toolbox = Toolbox("calculator")
        rows = toolbox.offer(rows, trained_tools(tokenizer))
        # References may serve the loss alone, which parses no calls.
        if not isinstance(task, References) and any(runs_tools(row, toolbox) for row in rows):
            CallFormat(tokenizer)
        return rows

    def setup_references(self, references: References) -> None:
        references.questions = [row and strip_tool_turns(row, self.toolbox) for row in references.questions]
        if any(runs_tools(row, self.toolbox) for row in references.rows()):
            references.max_new_tokens += CALL_TOKENS

    def generate(
        self, model: Model, tokenizer: Tokenizer, task: Task, rows: list[Row], decoding: Decoding, progress: str | None
    ) -> list[Sample]:
        if isinstance(decoding, BeamSearch):
            raise MorphError("A model that calls tools has no beam search. Leave `num_beams` out.")
        if getattr(task, "grades_calls", False):
            return _generate_calls(model, tokenizer, rows, decoding, progress)
        return _generate_answers(model, tokenizer, rows, decoding, self.toolbox, progress)

    def wrap_pair(self, pair: Row, chosen: Row) -> Row:
        return first_differing_turn(pair) if "tool_turns" in chosen else pair


class ToolChat(ChatFeature):
    def __init__(self, chat: Conversation) -> None:
        super().__init__(chat)
        self.toolbox = _toolbox(chat.options)
        self.schemas = tools_for_chat(chat.tokenizer, self.toolbox, chat.has_turns)
        if self.schemas:
            self.form = CallFormat(chat.tokenizer)
            chat.tools, chat.stops, chat.decode = list(self.schemas.values()), self.form.stops, self.form.before_calls

    def continue_answer(
        self, first: TextStream, generate: Callable[[list[Message]], TextStream]
    ) -> tuple[list[Message], bool] | None:
        if not self.schemas:
            return None
        exchange, stream = Exchange(self.form, self.toolbox, self.schemas, len(self.chat.turns)), first
        while exchange.take(stream.written):
            stream.write("\n" if stream.text else "")
            logger.info(printable("\n".join(exchange.latest)))
            stream = generate(exchange.turns)
        return exchange.turns, exchange.finished


def generate_with_tools(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str | list[Message],
    tools: Tools = None,
    *,
    max_tool_calls: int = MAX_TOOL_CALLS,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    seed: int = 0,
) -> list[Message]:
    """Sample one prompt, running the model's tool calls until it gives a final answer.

    Args:
        model: The model, with or without an adapter.
        tokenizer: Its tokenizer.
        prompt: A question, or a conversation.
        tools: The functions that the model may call. Defaults to the calculator.
        max_tool_calls: The most calls in the answer.
        max_new_tokens: The limit for each turn that the model writes.
        temperature: 0 is greedy.
        seed: The sampling seed.

    Returns:
        The new turns: the model's calls, their results, and last its answer.
    """
    toolbox = Toolbox("calculator" if tools is None else tools, max_tool_calls)
    decoding, tokenizer = Decoding(1, temperature, max_new_tokens, 1, seed), with_template(tokenizer, None)
    rows = toolbox.offer([{"prompt": as_messages(prompt, "user")}], trained_tools(tokenizer))
    (answer,) = _generate_answers(model, tokenizer, rows, decoding, toolbox)
    if not answer.finished:
        logger.warning("The answer was cut off, by `max_new_tokens`, `max_tool_calls` or the model's context.")
    return answer.columns.get("tool_turns", [{"role": "assistant", "content": answer.text}])


def strip_tool_turns(question: Row, toolbox: Toolbox) -> Row:
    """`question` without its trailing tool calls and results, where `toolbox` lets the model make those calls."""
    if not runs_tools(question, toolbox):
        return question
    turns, end = question["prompt"], len(question["prompt"])
    for place in reversed(range(1, len(turns))):
        names = {call["function"]["name"] for call in turns[place].get("tool_calls", ())}
        if names and names <= toolbox.functions.keys():
            end = place
        elif turns[place]["role"] != "tool":
            break
    return question | {"prompt": turns[:end]}


def first_differing_turn(pair: Row) -> Row:
    """A mined pair cut down to the first turn that differs, because DPO would score the tool results after it."""
    sides = [
        [{k: v for k, v in turn.items() if k != "weight"} for turn in pair[name]] for name in ("chosen", "rejected")
    ]
    place = next((i for i, (one, other) in enumerate(zip(*sides, strict=False)) if one != other), 0)
    parted = {"prompt": pair["prompt"] + sides[0][:place], "chosen": [sides[0][place]], "rejected": [sides[1][place]]}
    return pair | parted


def _toolbox(options: FeatureOptions) -> Toolbox:
    return Toolbox(options.tools, MAX_TOOL_CALLS if options.max_tool_calls is None else options.max_tool_calls)


def _generate_answers(
    model: Model,
    tokenizer: Tokenizer,
    rows: list[Row],
    decoding: Decoding,
    toolbox: Toolbox,
    progress: str | None = None,
) -> list[Sample]:
    """Every sample, grouped by row. Only rows that offer one of the toolbox's functions go through the tool loop."""
    runs = [runs_tools(row, toolbox) for row in rows]
    parts = {kind: [row for row, own in zip(rows, runs, strict=True) if own == kind] for kind in (True, False)}
    texts, finished = complete(model, tokenizer, parts[False], decoding, progress) if parts[False] else ([], [])
    looped = _run_tool_loop(model, tokenizer, parts[True], decoding, toolbox, progress) if parts[True] else []
    answers = {False: map(Sample, texts, finished), True: iter(looped)}
    return [next(answers[kind]) for kind in runs for _ in range(decoding.samples)]


def runs_tools(row: Row, toolbox: Toolbox) -> bool:
    return isinstance(row["prompt"], list) and toolbox.runs_for(read_schemas(row.get("tools")))


def _run_tool_loop(
    model: Model, tokenizer: Tokenizer, rows: list[Row], decoding: Decoding, toolbox: Toolbox, progress: str | None
) -> list[Sample]:
    form, context = CallFormat(tokenizer), context_length(model)
    rows = [row for row in rows for _ in range(decoding.samples)]
    exchanges = [Exchange(form, toolbox, read_schemas(row["tools"]), len(row["prompt"]) - 1) for row in rows]

    def with_history(index: int) -> Row:
        return rows[index] | {"prompt": [*rows[index]["prompt"], *exchanges[index].turns]}

    def has_room(row: Row) -> bool:
        return not context or len(prompt_ids(tokenizer, row)) + step.max_new_tokens <= context

    step, active, full = replace(decoding, samples=1), list(range(len(rows))), 0
    while active:
        generated = generate_ids(
            model, tokenizer, [with_history(index) for index in active], step, form.stops, progress
        )
        called = [index for index, ids in zip(active, generated, strict=True) if exchanges[index].take(ids)]
        active = [index for index in called if has_room(with_history(index))]
        full += len(called) - len(active)
        step, progress = replace(step, seed=(step.seed + 1) % 2**32), progress and "After calls"
    if full:
        logger.warning(f"{full:,} answers end at a tool's result: the model's {context:,} positions are full.")
    return [
        Sample(
            e.text, e.finished, {"tool_turns": e.turns}, {"tool_calls": float(e.calls), "tool_errors": float(e.errors)}
        )
        for e in exchanges
    ]


def _generate_calls(
    model: Model, tokenizer: Tokenizer, rows: list[Row], decoding: Decoding, progress: str | None
) -> list[Sample]:
    """One turn for each sample, with its tool calls rewritten as `<tool_call>` text whatever the chat template."""
    form, answers = CallFormat(tokenizer), []
    for index, ids in enumerate(generate_ids(model, tokenizer, rows, decoding, form.stops, progress)):
        text, ended = text_and_end(tokenizer, ids, form.stops)
        with suppress(MalformedCall):
            schemas = read_schemas(rows[index // decoding.samples].get("tools"))
            text = calls_as_text(form.read(ids, list(schemas.values())))
        answers.append(Sample(text, ended))
    return answers
