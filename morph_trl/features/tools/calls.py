"""Parse tool calls from generated text, using the response templates of Transformers."""

import json
import re
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING

from morph_trl.data.chat import adapt_chat, as_messages, render, split_default_system, template_support, turn_ending
from morph_trl.data.defaults import split_defaults
from morph_trl.data.masks import mark_chat
from morph_trl.data.reasoning import THINK, with_think_tags
from morph_trl.data.templates import stop_token_ids
from morph_trl.features.tools.schemas import Schema
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CALL = {"type": "function", "function": "{content}"}
# The Hermes format, which Qwen and many others use. We also write it for templates without tool support.
TAGGED = {"open_pattern": r"\n?<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
TAGGED |= {"transform": _CALL}
_MISTRAL = {"open": "[TOOL_CALLS]", "close": "</s>", "content": "json", "transform_each": True}
_MISTRAL |= {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}}
_PROBE = {"name": "f", "arguments": {"x": "y"}}


class MalformedCall(Exception):
    """A tool call that cannot be parsed. The message is sent back to the model."""


def response_template(calls: JsonDict, stops: list[str]) -> JsonDict:
    content = {"content_args": {"strip": False}, "repeats": True, "join": ""} | ({"close": stops} if stops else {})
    fields = {"tool_calls": calls, "content": content}
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\Z", "fields": fields}


def parse_turn(text: str, template: JsonDict, prompt: str = "", schemas: list[Schema] | None = None) -> Message:
    """Parse an assistant message. Each of its `tool_calls` has a `function` with a `name` and `arguments`."""
    from transformers.utils.chat_parsing import parse_response

    try:
        turn = parse_response(text, template, prefix=prompt, tools=schemas)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = error.__cause__
        detail = f" as JSON: {cause.msg} at character {cause.pos}" if isinstance(cause, json.JSONDecodeError) else ""
        raise MalformedCall(f"the call cannot be read{detail}") from None
    for call in turn.get("tool_calls", ()):
        function = call.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MalformedCall("a call needs a `name` and `arguments`")
        arguments = function.get("arguments", function.get("parameters")) or {}
        if isinstance(arguments, str):  # OpenAI's format
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            raise MalformedCall("`arguments` must be a JSON object")
        call["function"] = {"name": function["name"], "arguments": arguments}
        if re.search("[\ud800-\udfff]", json.dumps(call, ensure_ascii=False)):  # tokenizers reject these
            raise MalformedCall("the call has half of a \\u surrogate pair")
    return turn | {"content": (turn.get("content") or "").strip()}


class CallFormat:
    """The tool-call syntax of a tokenizer's chat template. Raises `MorphError` if there is no parser for it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer, closing = tokenizer, turn_ending(tokenizer)
        call = {"role": "assistant", "tool_calls": [{"id": "call00001", "function": _PROBE}]}
        result = {"role": "tool", "content": "Result", "name": "f", "tool_call_id": "call00001"}
        chat = adapt_chat(tokenizer, as_messages("Question", "user"), as_messages([call, result], "assistant"), None)
        marked = mark_chat(tokenizer, chat, closing, {})
        rendered = marked.text[slice(*marked.spans[0])]
        # Some templates end a call with a token of its own, as gpt-oss does with <|call|>.
        last = max((token for token in closing.tokens if rendered.endswith(token)), key=len, default=closing.stop)
        self.stops: list[int] = list(dict.fromkeys([*stop_token_ids(tokenizer), tokenizer.convert_tokens_to_ids(last)]))
        self.special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        # The generation prompt tells the parser whether the turn starts inside a block, such as <think>.
        self.prefix = render(tokenizer, as_messages("Question", "user"), prompt=True)
        self.template = _known_response_template(tokenizer) or self._infer_template(rendered)

    def _infer_template(self, rendered: str) -> JsonDict:
        for calls in (TAGGED, _MISTRAL):
            template = response_template(calls, self.tokenizer.convert_ids_to_tokens(self.stops))
            with suppress(MalformedCall):
                if [call["function"] for call in parse_turn(rendered, template).get("tool_calls", ())] == [_PROBE]:
                    return template
        raise MorphError(
            f"The chat template writes a call as {rendered[:120]!r}, and there is no parser for that. Set the "
            "tokenizer's `response_template`, or train with `template: chatml`."
        )

    def read(self, ids: list[int], schemas: list[Schema]) -> Message:
        """Parse generated `ids` as an assistant message. Raises `MalformedCall`."""
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return parse_turn(text, self.template, self.prefix, schemas)

    def calls_in(self, ids: list[int], schemas: list[Schema]) -> list[JsonDict] | None:
        """The `name` and `arguments` of each call in `ids`, or None if one is malformed."""
        with suppress(MalformedCall):
            return [call["function"] for call in self.read(ids, schemas).get("tool_calls", ())]
        return None

    def before_calls(self, ids: list[int], whole: bool) -> str:
        """Decode `ids` up to the first call. Unless they are the `whole` turn, also hold back a partial opening tag."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        opener = load_response_template(self.template).fields["tool_calls"].open_re
        if opener and (found := opener.search(text, partial=not whole)):
            text = text[: found.start()]
        if any(token in text for token in self.special):
            text = with_think_tags(text)
        for token in self.special:
            text = text if token in (THINK.open, THINK.close) else text.replace(token, "")
        return text


def _known_response_template(tokenizer: "PreTrainedTokenizerBase") -> JsonDict | None:
    """The tokenizer's own response template, or the one that TRL has for its chat template."""
    from trl.chat_template_utils import add_response_schema

    if template_support(tokenizer).arguments is None:
        return None
    if "tool_calls" in (tokenizer.response_template or {}).get("fields", ()):
        return tokenizer.response_template
    bare = copy(tokenizer)
    bare.chat_template = split_defaults(split_default_system(tokenizer.chat_template)[1])[1]
    try:
        return add_response_schema(bare).response_template
    except ValueError:
        return None
