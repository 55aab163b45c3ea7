"""Rendering conversations under any chat template.

Templates differ in what they support. Each is probed once with small conversations. What it would drop or refuse (a
system turn, tool definitions, a tool call, a tool result) is then written into neighboring turns as text.
"""

import json
import re
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from morph_trl.data.compiled_template import render_plain
from morph_trl.data.layouts.turns import ARGUMENT_KEYS, with_standard_keys
from morph_trl.data.reasoning import REASONING_TAGS, THINK, ReasoningTags, keyed_reasoning, without_reasoning
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, JsonDict, Message, Tokenizer

# Replaces a turn's content while a template is probed.
MARK = "\ue000mark\ue001"
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_USER: Message = {"role": "user", "content": "Question"}
# The Jinja prefix that `set_default_system` writes.
_DEFAULT_SYSTEM = re.compile(r'\{% set default_system = ("(?:[^"\\]|\\.)*") %\}.*?\{# the template #\}', re.DOTALL)
_ADDS_SYSTEM = (
    "{% if messages and messages[0]['role'] != 'system' %}"
    "{% set messages = [{'role': 'system', 'content': default_system}] + messages %}{% endif %}"
)


@dataclass(frozen=True)
class TemplateSupport:
    """What a chat template renders natively."""

    system: bool
    tools: bool
    arguments: type | None  # dict or str: how it takes a tool call's arguments. None if it drops calls
    results: bool
    markup: ReasoningTags | None  # the reasoning tags that the template knows
    reasoning_key: bool  # whether it renders the last turn's `reasoning_content`
    reasoning_inline: bool  # whether it keeps the last turn's reasoning when that is inline in `markup`


_SUPPORT_CACHE: dict[str, TemplateSupport] = {}


def render(tokenizer: Tokenizer, messages: list[Message], prompt: bool = False, **options: Any) -> str:
    """Apply the chat template. With `prompt`, add the generation prompt."""
    if options in ({}, {"tools": None}) and (text := render_plain(tokenizer, messages, prompt)) is not None:
        return text
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt, **options)
    except Exception as error:  # Jinja can raise anything
        raise MorphError(f"the chat template refuses this conversation: {error}") from error


def template_support(tokenizer: Tokenizer) -> TemplateSupport:
    """Probe the tokenizer's chat template. The result is cached per template."""
    key = str(tokenizer.chat_template)
    if key in _SUPPORT_CACHE:
        return _SUPPORT_CACHE[key]

    def shows(messages: list[Message], **options: Any) -> bool:
        with suppress(MorphError):
            return "probe_value" in render(tokenizer, messages, **options)
        return False

    def call(arguments: Json) -> Message:
        function = {"name": "f", "arguments": arguments}
        calls = [{"id": "call00001", "type": "function", "function": function}]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "probe_value", "description": "f", "parameters": schema}}
    forms = {dict: {"x": "probe_value"}, str: '{"x": "probe_value"}'}
    form = next((kind for kind, arguments in forms.items() if shows([_USER, call(arguments)])), None)
    call_turn = {"role": "assistant", "content": "Call"} if form is None else call({} if form is dict else "{}")
    result = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "probe_value"}
    markup = next((markup for markup in REASONING_TAGS if markup.open in key or markup.close in key), None)
    channels = "<|channel|>" in key  # gpt-oss: `<think>` would survive, but inside the final answer
    answer = {"role": "assistant", "content": "Answer"}
    keyed = [_USER, answer | {"reasoning_content": "probe_value"}]
    inline = markup is not None and shows([_USER, answer | {"content": markup.block("probe_value") + "Answer"}])
    _SUPPORT_CACHE[key] = TemplateSupport(
        system=shows([{"role": "system", "content": "probe_value"}, _USER]),
        tools=shows([_USER], tools=[tool]),
        arguments=form,
        results=shows([_USER, call_turn, result]),
        markup=THINK if channels else markup,
        reasoning_key=shows(keyed) or shows(keyed, enable_thinking=True),
        reasoning_inline=inline and not channels,
    )
    return _SUPPORT_CACHE[key]


def edit_template(tokenizer: Tokenizer, edit: Callable[[str], str]) -> None:
    """Apply `edit` to the tokenizer's chat template, or to each of its named templates."""
    known = tokenizer.chat_template
    tokenizer.chat_template = {k: edit(v) for k, v in known.items()} if isinstance(known, dict) else edit(known)


def split_default_system(template: str | dict[str, str] | None) -> tuple[str | None, str]:
    """The system message that `set_default_system` stored in a template, and the template without it."""
    source = str(template.get("default") if isinstance(template, dict) else template)
    found = _DEFAULT_SYSTEM.match(source)
    return (json.loads(found[1]), source[found.end() :]) if found else (None, source)


def set_default_system(tokenizer: Tokenizer, text: str) -> None:
    """Store `text` in the template as the system message of every conversation that has none."""
    # If the template has no system turn, `adapt_chat` writes the message into the first user turn.
    adding = _ADDS_SYSTEM if template_support(tokenizer).system else ""

    def with_system(template: str) -> str:
        native = split_default_system(template)[1]
        return (
            f"{{% set default_system = {json.dumps(text, ensure_ascii=False)} %}}{adding}{{# the template #}}{native}"
        )

    edit_template(tokenizer, with_system)


def escape_special_tokens(tokenizer: Tokenizer, text: str) -> str:
    """Put a space inside each special token in untrusted `text`, so that it cannot end its turn or open another."""
    return special_token_escaper(tokenizer)(text)


def special_token_escaper(tokenizer: Tokenizer, kept: Container[str] = ()) -> Callable[[str], str]:
    """`escape_special_tokens` for many texts. The tokens in `kept` stay as they are."""
    tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    starts = [f"{re.escape(x[0])}(?={re.escape(x[1:])})" for x in tokens if len(x) > 1 and x not in kept]
    return partial(re.compile("|".join(starts) or "(?!)").sub, r"\g<0> ")


def as_messages(value: Json, role: str) -> list[Message]:
    """A cell as new messages with a `role` and a string `content`. A plain string becomes one turn by `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise MorphError(f"expected text or a list of messages, but found {str(value)[:60]}")
    return [_message(turn) for turn in turns]


def _message(turn: Message) -> Message:
    if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in ("user", "assistant", "system"):
        return dict(turn)
    # Arrow fills in the keys of all other messages as nulls, and templates test whether a key is present.
    message = with_standard_keys({key: value for key, value in turn.items() if value is not None})
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content", ""))
    if not isinstance(role, str):
        raise MorphError("a message has no role")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise MorphError("a message holds a part that is not text")
        content = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if role == "function_call":
        message["tool_calls"], content = content, ""
    if calls := _json_list(message.pop("tool_calls", None), "tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    return message | {"role": ROLES.get(role, role), "content": content}


def _call(call: JsonDict) -> JsonDict:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise MorphError("a tool call has no name")
    arguments: object = next((function[key] for key in ARGUMENT_KEYS if function.get(key)), {})
    if isinstance(arguments, str):
        with suppress(ValueError):  # arguments that are not JSON stay a string
            arguments = json.loads(arguments)
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _json_list(value: Json, name: str) -> list[JsonDict]:
    if value is None:
        return []
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except ValueError as error:
            raise MorphError(f"`{name}` is not valid JSON: {error}") from error
    if not value or isinstance(value, str) and not value.strip():
        return []
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise MorphError(f"`{name}` must be a list of JSON objects")
    return items


def template_kwargs(cell: object) -> JsonDict:
    """A row's `chat_template_kwargs`, from a dict or a JSON string, without the nulls that Arrow adds."""
    if cell is None:
        return {}
    if isinstance(cell, str):
        with suppress(ValueError):
            cell = json.loads(cell.strip() or "null")
    if not isinstance(cell, dict | None):
        raise MorphError("`chat_template_kwargs` must be a JSON object")
    return {key: value for key, value in (cell or {}).items() if value is not None}


@dataclass
class Chat:
    """A conversation rewritten so that the template renders all of it."""

    messages: list[Message]
    tools: list[JsonDict] | None
    answer: int  # the index of the completion's first message
    as_text: bool  # whether anything unsupported was rewritten as text


def adapt_chat(tokenizer: Tokenizer, prompt: list[Message], completion: list[Message], tools: Json) -> Chat:
    """Rewrite what the template does not support. `prompt` and `completion` come from `as_messages`."""
    support = template_support(tokenizer)
    tools = _json_list(tools, "tools")
    head, tail = _adapt_turns(prompt, support), _adapt_turns(completion, support)
    opening = head or tail
    if opening and opening[0]["role"] != "system" and (system := split_default_system(tokenizer.chat_template)[0]):
        opening.insert(0, {"role": "system", "content": system})
    as_text = any(
        ("tool_calls" in turn and support.arguments is None) or (turn["role"] == "tool" and not support.results)
        for turn in prompt + completion
    )
    if tools and not support.tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        text = f"You can call these tools:\n<tools>\n{listing}\n</tools>"
        if opening and opening[0]["role"] == "system":
            opening[0]["content"] += f"\n\n{text}"
        else:
            opening.insert(0, {"role": "system", "content": text})
        tools, as_text = [], True
    if not support.system and [turn["role"] for turn in opening[:2]] == ["system", "user"]:
        first = opening.pop(0)
        opening[0]["content"] = f"{first['content']}\n\n{opening[0]['content']}"
        as_text = True
    return Chat(head + tail, tools or None, len(head), as_text)


def _adapt_turns(messages: list[Message], support: TemplateSupport) -> list[Message]:
    fitted: list[Message] = []
    for index, original in enumerate(messages):
        turn = _adapt_reasoning(original, support) if original["role"] == "assistant" else dict(original)
        if "tool_calls" in turn and support.arguments is None:
            turn["content"] = calls_as_text(turn)
            del turn["tool_calls"]
        elif "tool_calls" in turn and support.arguments is str:
            turn["tool_calls"] = [_with_text_arguments(call) for call in turn["tool_calls"]]
        # Some templates refuse a tool result that follows no call, such as the error for a malformed call.
        if turn["role"] == "tool" and (not support.results or turn.get("malformed")):
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
            if index and messages[index - 1]["role"] == "tool":  # such templates often insist that roles alternate
                fitted[-1]["content"] += f"\n{turn['content']}"
                continue
        fitted.append(turn)
    return fitted


def _adapt_reasoning(turn: Message, support: TemplateSupport) -> Message:
    """A copy of `turn` with its reasoning where the template reads it: in `reasoning_content`, or inline in tags."""
    content, native = turn["content"], support.markup
    if native is None:
        return dict(turn)
    tags = next((m for m in (native, THINK) if content.lstrip().startswith(m.open) and m.close in content), None)
    reasoning, answer = (tags or native).split(turn)
    if support.reasoning_key:
        if tags and (tags != native or not support.reasoning_inline):
            return without_reasoning(turn, answer) | ({"reasoning_content": reasoning} if reasoning else {})
    elif tags not in (None, native):
        return without_reasoning(turn, (native.block(reasoning) if reasoning else "") + answer)
    elif support.reasoning_inline and reasoning and (keyed_reasoning(turn) or native.open not in content):
        return without_reasoning(turn, native.block(reasoning) + answer)
    return dict(turn)


def calls_as_text(turn: Message) -> str:
    """A turn's content followed by its tool calls as `<tool_call>` blocks, for a template without tool support."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return "\n".join(filter(None, [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


def _with_text_arguments(call: JsonDict) -> JsonDict:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


@dataclass(frozen=True)
class TurnEnding:
    """How a chat template closes an assistant turn."""

    stop: str  # the token at which generation must stop
    trailer: str | None  # the text after `stop` in the last turn; None if the template leaves that turn open
    history_stop: str  # the token that closes a turn when another follows
    stops: tuple[str, ...]  # those of the two that never occur inside a turn
    tokens: tuple[str, ...]  # the tokenizer's added tokens; a span must not start inside one


def turn_ending(tokenizer: Tokenizer) -> TurnEnding:
    """Probe the tokenizer's chat template for the tokens that close an assistant turn."""
    tokens = tuple(token for token in tokenizer.get_added_vocab() if token.strip())

    def first_token(text: str) -> str | None:
        found = [token for token in tokens if token in text]
        return min(found, key=lambda token: (text.index(token), -len(token)), default=None)

    turns = [_USER, {"role": "assistant", "content": MARK}]
    head, shown, tail = render(tokenizer, turns).partition(MARK)
    if not shown:
        raise MorphError("The chat template does not show an assistant's text. Choose another with `template`.")
    between = ""
    with suppress(MorphError):  # a template may take one exchange only
        between = render(tokenizer, [*turns, _USER]).partition(MARK)[2].partition(_USER["content"])[0]
    closing = first_token(tail)
    stop = closing or first_token(between) or tokenizer.eos_token
    if stop is None:
        raise MorphError("No token ends a turn, so the model could never stop. Set `tokenizer.eos_token`.")
    history_stop = first_token(between) or stop
    # OLMo closes earlier turns with a second token. So does gpt-oss, but that one also closes its reasoning.
    reasoned = render(tokenizer, [_USER, turns[1] | {"thinking": "So"}]).partition(MARK)[0]
    stops = (stop,) if reasoned.count(history_stop) > head.count(history_stop) else (stop, history_stop)
    return TurnEnding(stop, tail.partition(stop)[2] if closing else None, history_stop, stops, tokens)
