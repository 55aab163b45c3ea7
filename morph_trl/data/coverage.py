"""Checks that a chat template rendered all of a conversation, and that no content is read as a special token."""

import re
from contextlib import suppress

from morph_trl.data.chat import Chat, render, template_support
from morph_trl.data.defaults import template_reads
from morph_trl.data.reasoning import REASONING_TAGS, THINK, ReasoningTags, keyed_reasoning, without_reasoning
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, JsonDict, Message, Tokenizer

# Only letters and digits, so that it survives a template's quoting and escaping.
_TRACER = re.compile(r"zqx(\d+)xqz")
# `apply_chat_template` reads these itself.
_RENDERING_KWARGS = ("tools", "chat_template", "continue_final_message")
_PLAIN_KEYS = frozenset(("role", "content", "weight"))


def coverage_warnings(
    tokenizer: Tokenizer, chat: Chat, text: str, options: JsonDict, written: int | None = None
) -> dict[str, str]:
    """Warnings, by kind, about the parts of `chat` that are missing from its rendered `text`.

    `written` is the index of a turn whose reasoning was inserted into `text` after rendering.
    """
    support = template_support(tokenizer)
    markup = support.markup or THINK
    missing = [] if _is_plain(chat, markup) else _missing_tracers(tokenizer, chat, options, markup)
    missing += _changed_text(chat, text, markup)
    if not missing and not options:
        return {}
    template, found = str(tokenizer.chat_template), {}
    unused = [
        f"chat_template_kwargs.{k}" for k in options if k not in _RENDERING_KWARGS and not template_reads(template, k)
    ]
    for kind, index, what in missing:
        if kind == "unused_key":
            unused.append(what)
        elif what == "the reasoning" and index == written:
            continue
        elif what == "the reasoning" and not (support.markup or support.reasoning_key):
            found[kind] = (
                f"the chat template does not read `reasoning_content`, so that of turn {index + 1} is not trained; "
                "to train it, put it in the content between <think> and </think>"
            )
        else:
            place = f" of turn {index + 1}" if index >= 0 else ""
            found.setdefault(kind, f"the chat template drops {what}{place}")
    if unused:
        found["unused_key"] = f"the chat template does not read {', '.join(f'`{n}`' for n in dict.fromkeys(unused))}"
    return found


def _changed_text(chat: Chat, text: str, markup: ReasoningTags) -> list[tuple[str, int, str]]:
    """The turns whose content is not all in `text`. Trimming and JSON quoting do not count as changes."""

    def letters(value: str) -> str:
        return "".join(filter(str.isalnum, value.replace("\\n", "").replace("\\t", "")))

    lost = []
    for index, turn in enumerate(chat.messages):
        if turn["content"].strip() in text:
            continue
        reasoning, answer = markup.split({"content": turn["content"]})
        for what, part in (("the reasoning", reasoning), ("or changes the text", answer)):
            if part.strip() not in text and letters(part) not in letters(text):
                lost.append(("rewritten", index, what))
    return lost


def _is_plain(chat: Chat, markup: ReasoningTags) -> bool:
    """Whether `chat` is only text, with no tools, no system turn after the first and no reasoning before the last."""
    last = len(chat.messages) - 1
    for index, turn in enumerate(chat.messages):
        has_role = turn["role"] in ("user", "assistant") if index else turn["role"] != "tool"
        if not has_role or not _PLAIN_KEYS.issuperset(turn) or (index < last and markup.close in turn["content"]):
            return False
    return not chat.tools


def _missing_tracers(
    tokenizer: Tokenizer, chat: Chat, options: JsonDict, markup: ReasoningTags
) -> list[tuple[str, int, str]]:
    """Render again with a numbered tracer string in each part, and return the parts whose tracer is missing.

    Searching for the parts themselves would miss some: a dropped call's "Rome" is in the user's question too.
    """
    parts: list[tuple[str, int, str]] = []

    def trace(value: Json, kind: str, index: int, what: str) -> Json:
        """`value` with a tracer in each string, and in each key."""
        if isinstance(value, dict):
            return {trace(k, kind, index, what): trace(v, kind, index, what) for k, v in value.items()}
        if isinstance(value, list):
            return [trace(item, kind, index, what) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        parts.append((kind, index, what))
        return f"{value}zqx{len(parts) - 1}xqz"

    def traced_call(call: JsonDict, index: int, number: int) -> JsonDict:
        function, what = call["function"], f"call {number} ({call['function']['name']})"
        name = trace(function["name"], "dropped", index, what)
        arguments = trace(function["arguments"], "dropped", index, f"an argument of {what}")
        return call | {"function": {"name": name, "arguments": arguments}}

    def traced_turn(turn: Message, index: int) -> Message:
        kind, what = ("dropped", "the tool result") if turn["role"] == "tool" else ("rewritten", "the text")
        head, close, answer = turn["content"].rpartition(markup.close)
        if head.replace(markup.open, "").strip():
            head = trace(head, kind, index, "the reasoning")
        new = without_reasoning(turn, head + close + trace(answer, kind, index, what))
        if reasoning := keyed_reasoning(turn):
            new["reasoning_content"] = trace(reasoning, "rewritten", index, "the reasoning")
        if "tool_calls" in turn:
            new["tool_calls"] = [traced_call(call, index, n) for n, call in enumerate(turn["tool_calls"], 1)]
        if "name" in turn and turn["role"] != "tool":
            new["name"] = trace(turn["name"], "unused_key", index, "name")
        return new

    def traced_tool(tool: JsonDict) -> JsonDict:
        function = dict(tool["function"] if (nested := isinstance(tool.get("function"), dict)) else tool)
        what = f"the tool {function.get('name')}"
        for key, part in (("name", what), ("description", f"the description of {what}")):
            if key in function:
                function[key] = trace(function[key], "dropped", -1, part)
        if isinstance(schema := function.get("parameters"), dict) and isinstance(schema.get("properties"), dict):
            named = {trace(k, "dropped", -1, f"a parameter of {what}"): v for k, v in schema["properties"].items()}
            function["parameters"] = schema | {"properties": named}
        return tool | {"function": function} if nested else function

    turns = [traced_turn(turn, index) for index, turn in enumerate(chat.messages)]
    tools = chat.tools and [traced_tool(tool) for tool in chat.tools]
    with suppress(MorphError):  # a template may check the names that now hold tracers
        text = render(tokenizer, turns, turns[-1]["role"] != "assistant", **{"tools": tools, **options})
        seen = set(map(int, _TRACER.findall(text)))
        return [part for number, part in enumerate(parts) if number not in seen]
    return []


class SpecialTokens:
    """Finds structural tokens in a row's content, where they would end a turn or open another.

    These are BOS, EOS, padding and the special tokens that the template writes, except reasoning tags.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        named, template = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token), str(tokenizer.chat_template)
        tags = "".join(markup.open + markup.close for markup in REASONING_TAGS)
        tokens = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content in named or (token.special and token.content in template and token.content not in tags)
        ]
        self.pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def in_chat(self, chat: Chat) -> dict[str, str]:
        """A warning about the first turn that has one. Assistant turns come first, since they are trained."""
        first: dict[str, str] = {}
        for number, turn in enumerate(chat.messages, 1):
            if found := self.pattern.search(f"{turn['content']} {keyed_reasoning(turn)} {turn.get('tool_calls')}"):
                warning = _special(f"turn {number} ({turn['role']})", found[0])
                if turn["role"] == "assistant":
                    return warning
                first = first or warning
        if first:
            return first
        found = self.pattern.search(str(chat.tools))
        return _special("`tools`", found[0]) if found else {}

    def in_plain(self, prompt: str, answer: str, name: str) -> dict[str, str]:
        """`in_chat` for raw text, which may end with one. Text that starts with one is taken as preformatted."""
        found = self.pattern.search(answer)
        if not found or not self.pattern.sub("", answer[found.end() :]).strip() or not (prompt or found.start()):
            return {}
        return _special(f"the {name}", found[0])


def _special(place: str, token: str) -> dict[str, str]:
    return {"special_token": f"{place} holds {token}, which the model reads as that special token and not as text"}
