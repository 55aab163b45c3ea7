"""From a request to its prompts' token ids, sampling settings and constraints."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from morph_trl.data.attachments import DOCUMENT, IMAGES, VIDEOS
from morph_trl.data.chat import as_messages, template_support
from morph_trl.data.defaults import template_reads
from morph_trl.data.masks import encode
from morph_trl.data.templates import encode_prompt
from morph_trl.evaluation.answers import fit_texts
from morph_trl.evaluation.completions import Decoding, context_length, prompt_ids
from morph_trl.evaluation.constraints import AnswerFormat, JsonConstraint, json_grammar
from morph_trl.evaluation.conversation import Conversation
from morph_trl.evaluation.hooks import FeatureOptions, model_inputs
from morph_trl.evaluation.prompting import text_escaper
from morph_trl.fastpath.sampling import Sampling
from morph_trl.feature import FUNCTIONS
from morph_trl.serving.choice import CallReader, Plan
from morph_trl.serving.protocol import ChatMessage, ChatRequest, CompletionRequest, Request, RequestError, Tool
from morph_trl.utils.logging import warnings_only, without_warnings
from morph_trl.utils.types import JsonDict, Message, Model, Row, Tokenizer

_MEDIA_PARTS = {"image_url": IMAGES, "video_url": VIDEOS}
_MAX_TOKEN_CHARACTERS = 128  # so that a far too long prompt is refused before it is tokenized
_COLDEST = 1e-4  # a lower temperature is greedy
_TEMPLATE_ARGUMENTS = ("messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token")
_TOOL_CALL = "<tool_call>\n"


class Planner:
    """Construction needs no weights. `plans` may run the model's encoders, so only the engine's thread calls it.

    Args:
        max_new_tokens: The limit of a chat request that names none.
    """

    def __init__(self, path: str, tokenizer: Tokenizer, max_new_tokens: int, ignore_job: bool = False) -> None:
        self.path, self._saved_tokenizer, self.ignore_job = path, tokenizer, ignore_job
        self.decoding = Decoding(1, 0.0, max_new_tokens, 1, 0)
        self._conversation = lru_cache(maxsize=None)(self._new_conversation)
        self._grammar = lru_cache(maxsize=32)(lambda schema: json_grammar(self._form, json.loads(schema)))
        self.chat = self._conversation(None)
        self.tokenizer, self.escape = self.chat.tokenizer, text_escaper(self.chat.tokenizer)

    def _new_conversation(self, skill: str | None) -> Conversation:
        """How the model's features take a skill. Its history is not used: a request brings its own."""
        options = FeatureOptions(skill=skill, tools="none")  # the client runs the tools
        with warnings_only():
            return Conversation(self.path, self._saved_tokenizer, self.decoding, None, options, None, self.ignore_job)

    @cached_property
    def _form(self) -> AnswerFormat:
        if self.chat.raw:
            raise RequestError("The model was trained on raw text, so it takes no `response_format` and no tools.")
        return self.chat.answerer.form if self.chat.answerer else AnswerFormat(self.tokenizer)

    @cached_property
    def _calls(self) -> CallReader:
        return resolve_name(FUNCTIONS["CallFormat"])(self._form.tokenizer)

    def plans(self, model: Model, request: Request) -> list[Plan]:
        """One for each prompt. Raises `RequestError` or `MorphError`."""
        chat = self._conversation(request.skill)
        if (token := max(request.logit_bias, default=0)) >= len(self.tokenizer):
            raise RequestError(f"`logit_bias` has the token {token}, which the model lacks.", param="logit_bias")
        if isinstance(request, ChatRequest):
            return [self._chat_plan(model, chat, request)]
        assert isinstance(request, CompletionRequest)
        plans = []
        for text in [request.prompt] if isinstance(request.prompt, str) else request.prompt:
            self._check_length(model, len(text) // _MAX_TOKEN_CHARACTERS)
            ids = encode_prompt(self.tokenizer, self.escape(text))
            plans.append(self._plan(model, chat, request, ids, request.max_tokens, chat.stops))
            plans[-1].raw = True
        return plans

    def _check_length(self, model: Model, tokens: int) -> int | None:
        """The positions that are left after `tokens`, if the model has a limit."""
        context = context_length(model)
        if context and tokens >= context:
            message = f"The prompt has at least {tokens:,} tokens, and the model has {context:,} positions."
            raise RequestError(message, code="context_length_exceeded")
        return context and context - tokens

    def _plan(
        self, model: Model, chat: Conversation, request: Request, ids: list[int], wanted: int | None, stops: list[int]
    ) -> Plan:
        if not ids:
            raise RequestError("The prompt is empty.")
        room, wanted = (
            self._check_length(model, len(ids) + chat.extra_positions),
            wanted or self.decoding.max_new_tokens,
        )
        for feature in chat.features:
            ids = feature.wrap_prompt(model, ids)
        # OpenAI's default is 1. A classifier or an extractor gives its best answer.
        default = 0.0 if chat.answerer and isinstance(request, ChatRequest) else 1.0
        temperature = default if request.temperature is None else request.temperature
        settings = temperature * (temperature >= _COLDEST), request.top_k, request.top_p, request.min_p
        return Plan(ids, Sampling(min(wanted, room or wanted), stops, *settings))

    def _chat_plan(self, model: Model, chat: Conversation, request: ChatRequest) -> Plan:
        offered = request.tools if request.tool_choice != "none" else []
        forced, schema = _forced_tools(request), _response_schema(request)
        if offered and schema and not forced:
            raise RequestError("With `response_format` the model cannot call tools. Set `tool_choice`, or give one.")
        tools = [self.escape(tool.model_dump(exclude_none=True)) for tool in offered]
        row, wanted = self._row(model, chat, request, tools), request.max_completion_tokens or request.max_tokens
        answerer = chat.answerer if not offered else None
        if answerer and (not schema or request.response_format.type == "json_object" and chat.job.task == "extraction"):
            plan = self._plan(model, chat, request, answerer.prompt(row), 2**31, answerer.form.stops)
            room = plan.sampling.max_new_tokens  # a label is always whole
            limits = (
                answerer.task.max_new_tokens,
                min(wanted, room) if wanted and chat.job.task == "extraction" else room,
            )
            plan.sampling = replace(plan.sampling, max_new_tokens=answerer.constraint(*limits)[1])
            plan.constraint, plan.read = lambda: answerer.constraint(*limits)[0], answerer.read
            return plan
        if not (schema or forced):
            stops = self._calls.stops if tools else chat.stops
            plan = self._plan(model, chat, request, prompt_ids(self.tokenizer, row), wanted, stops)
            plan.calls, plan.tools, plan.raw = self._calls if tools else None, tools, chat.raw
            plan.max_calls = None if request.parallel_tool_calls else 1
            return plan
        options = self._form.options | row["chat_template_kwargs"]
        ids = prompt_ids(self.tokenizer, row | {"chat_template_kwargs": options}) + self._form.opening
        tagged = _TOOL_CALL.strip() in str(self.tokenizer.chat_template)
        if forced and (tagged or template_support(self.tokenizer).arguments is None):
            ids += encode(self.tokenizer, [self._form.lead + _TOOL_CALL])[0]
        plan = self._plan(model, chat, request, ids, wanted, self._form.stops)
        grammar = self._grammar(json.dumps(_call_schema(forced) if forced else schema))
        plan.constraint, plan.forces_call = partial(JsonConstraint, self._form, grammar), bool(forced)
        return plan

    def _row(self, model: Model, chat: Conversation, request: ChatRequest, tools: list[JsonDict]) -> Row:
        """The request as a dataset row, with its attachments in its prompt.

        A classifier or an extractor gets the last user message alone, as in its training.
        """
        attached: dict[str, list[str]] = {}
        turns = as_messages([_plain_message(message, attached) for message in request.messages], "user")
        if chat.answerer and not (turns := [turn for turn in turns if turn["role"] == "user"][-1:]):
            raise RequestError("The model needs a user message with its text.", param="messages")
        for turn in (turn for turn in turns if turn["role"] == "user"):
            turn["content"] = chat.job.message(turn["content"].strip() if chat.answerer else turn["content"])
            if chat.answerer:
                with without_warnings():
                    (turn["content"],) = fit_texts(
                        self.tokenizer, [turn["content"]], chat.answerer.task.max_input_tokens
                    )
        self._check_length(model, len(str(turns)) // _MAX_TOKEN_CHARACTERS)
        if not chat.has_turns and (len(turns) > 1 or tools):
            raise RequestError("The model was trained on single texts, so it takes one user message and no tools.")
        turns = self.escape(turns if turns[0]["role"] == "system" else chat.system_turns + turns)
        # Only the template's own switches: Transformers would also take such arguments as `tokenize`.
        for name in request.chat_template_kwargs:
            if name in _TEMPLATE_ARGUMENTS or not template_reads(str(self.tokenizer.chat_template), name):
                raise RequestError(f"The chat template has no setting {name!r}.", param="chat_template_kwargs")
        options = request.chat_template_kwargs | {"continue_final_message": False}
        row = {"prompt": turns[0]["content"] if chat.raw else turns, "tools": tools, "chat_template_kwargs": options}
        readable = {config.learns_from for config in chat.components.values()}
        if unread := next((x for x in (*attached, *[DOCUMENT] * bool(request.document)) if x not in readable), None):
            raise RequestError(f"The model has no component that reads `{unread}`.")
        if not (attached or request.document):
            return row
        with TemporaryDirectory() as folder:  # a document that is given as text could be taken for a path
            if request.document:
                (file := Path(folder, "document.txt")).write_text(self.escape(request.document), "utf-8")
                row[DOCUMENT] = str(file)
            return model_inputs(model, self.tokenizer, [row | attached])[0]


def _plain_message(message: ChatMessage, attached: dict[str, list[str]]) -> Message:
    """The message with its content as one text. Its images and videos go into `attached`."""
    texts = [message.content] if isinstance(message.content, str) else []
    for part in message.content if isinstance(message.content, list) else ():
        kind = str(part.get("type"))
        url = found.get("url") if isinstance(found := part.get(kind), dict) else found
        if kind == "text" and isinstance(found, str):
            texts.append(found)
        elif kind in _MEDIA_PARTS and isinstance(url, str) and url.startswith("data:") and ";base64," in url[:100]:
            attached.setdefault(_MEDIA_PARTS[kind], []).append(url)
        else:
            raise RequestError(
                "A content part must be text, or an image or video as a base64 data URL. No URL or path is opened.",
                param="messages",
            )
    role = "system" if message.role == "developer" else message.role
    return message.model_dump(exclude_none=True) | {"role": role, "content": "".join(texts)}


def _forced_tools(request: ChatRequest) -> list[Tool]:
    """The tools of which one must be called."""
    choice = request.tool_choice
    if choice in ("none", "auto"):
        return []
    forced = [
        tool for tool in request.tools if not isinstance(choice, Tool) or tool.function.name == choice.function.name
    ]
    if not forced:
        raise RequestError("`tool_choice` asks for a tool that is not in `tools`.", param="tool_choice")
    return forced


def _response_schema(request: ChatRequest) -> JsonDict | None:
    wanted = request.response_format
    if wanted.json_schema:
        return wanted.json_schema.json_schema or {"type": "object"}
    return {"type": "object"} if wanted.type == "json_object" else None


def _call_schema(tools: list[Tool]) -> JsonDict:
    """The schema of `{"name": ..., "arguments": ...}`. Each tool's references move with its schema."""
    calls, definitions = [], {}
    for index, tool in enumerate(tools):
        parameters = {"type": "object", "additionalProperties": False} | (tool.function.parameters or {})
        definitions[f"t{index}"] = json.loads(
            json.dumps(parameters).replace('"$ref": "#', f'"$ref": "#/$defs/t{index}')
        )
        fields = {"name": {"const": tool.function.name}, "arguments": {"$ref": f"#/$defs/t{index}"}}
        calls.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    return {"anyOf": calls, "$defs": definitions}
