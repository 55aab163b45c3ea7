"""Conversations as OpenAI, ShareGPT and ChatML write them, turned into the messages that chat templates take."""

import json
import re
from typing import Any

from morph_trl.data.json_rows import CHATML, parse_json
from morph_trl.data.problems import BrokenRow, quote

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_OPENING = re.compile(r"[ \t]*(\w+)(?:[ \t]*\r?\n| |$)")


def as_text(value: Any, name: str) -> str:
    """A string, number or boolean as it was typed."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(value)
    raise BrokenRow(f"`{name}` is null or missing" if value is None else f"`{name}` must be text, not {quote(value)}")


def _decoded(value: Any, name: str) -> Any:
    """Tables, and some exports, hold a nested value as a JSON string."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BrokenRow as broken:
        raise BrokenRow(f"`{name}`: {broken}") from None


def as_messages(value: Any, name: str) -> list[Message]:
    """A list of turns, one turn, or either as a JSON string or ChatML."""
    if isinstance(value, str) and value.lstrip().startswith(CHATML):
        return parse_chatml(value)
    value = _decoded(value, name)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list) or not turns:
        raise BrokenRow(f"`{name}` must be a list of one or more messages, not {quote(value)}")
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
        except BrokenRow as broken:
            raise BrokenRow(f"message {number} of `{name}`: {broken}") from None
    return messages


def _message(turn: Any) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):
        turn = parse_json(turn)
    if not isinstance(turn, dict):
        raise BrokenRow(f"expected an object with `role` and `content`, found {quote(turn)}")
    rest = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = as_text(rest.pop("role" if "role" in rest else "from", None), "role").strip().lower()
    content = rest.pop("content" if "content" in rest else "value", None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    role = _role(speaker)
    if speaker == "function_call":
        calls, content = as_text(content, "value") if not isinstance(content, dict | list) else content, None
    if rest.get("weight", 1) not in (0, 1):
        raise BrokenRow(f"`weight` must be 0 or 1, not {quote(rest['weight'])}")
    if not calls:
        return {"role": role, "content": _content(content, role), **rest}
    if role != "assistant":
        raise BrokenRow(f"a {role} turn has tool calls; only the assistant makes them")
    calls = _decoded(calls, "tool_calls")
    calls = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": role, "content": "" if content is None else _content(content, role), "tool_calls": calls, **rest}


def _role(speaker: str) -> str:
    if speaker not in _ROLES:
        raise BrokenRow(f"unknown role {quote(speaker)}; use system, user, assistant or tool")
    return _ROLES[speaker]


def _content(content: Any, role: str) -> str:
    parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if parts and all(str(part["type"]).endswith("text") for part in content) and (content or role != "tool"):
        return "".join(as_text(part.get("text"), "text") for part in content)
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False)
    if parts:
        raise BrokenRow("`content` has a part that is not text, such as an image")
    return as_text(content, "content")


def _call(call: Any) -> dict[str, Any]:
    call = _decoded(call, "tool_calls")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenRow(f"a tool call needs a `name`; found {quote(call)}")
    # Templates serialise the arguments themselves, and would quote a string a second time.
    arguments = _decoded(function.get("arguments") or function.get("parameters") or {}, "arguments")
    if not isinstance(arguments, dict):
        raise BrokenRow(f"a tool call's `arguments` must be an object, not {quote(arguments)}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def as_tools(value: Any) -> str | None:
    """Tool definitions as one JSON string, in the form that Transformers' templates expect; None for none."""
    tools = _decoded(value, "tools")
    if not tools:
        return None
    tools = [_decoded(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BrokenRow(f"`tools` must be a list of objects, not {quote(value)}")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return json.dumps(wrapped, ensure_ascii=False)


def parse_chatml(text: str) -> list[Message]:
    """The turns of `<|im_start|>role\\ncontent<|im_end|>` text. Anything outside a turn makes the row broken."""
    messages = []
    for number, turn in enumerate(text.split(CHATML)[1:], 1):
        body, closed, after = turn.partition("<|im_end|>")
        opening = _OPENING.match(body)
        if not closed:
            raise BrokenRow(f"ChatML turn {number} has no <|im_end|>")
        if after.strip() not in ("", "<|endoftext|>"):
            raise BrokenRow(f"ChatML has text outside a turn: {quote(after.strip())}")
        if not opening:
            raise BrokenRow(f"ChatML turn {number} does not start with a role")
        messages.append({"role": _role(opening[1].lower()), "content": body[opening.end() :]})
    return messages
