"""The bodies and the streamed chunks of OpenAI's protocol, from the deltas of a request's choices."""

import json
import time
from dataclasses import replace
from uuid import uuid4

from morph_trl.serving.choice import Delta
from morph_trl.serving.engine import Accepted
from morph_trl.utils.types import JsonDict


class Response:
    """Give each delta to `add`. It is `complete` once every choice has finished."""

    def __init__(self, chat: bool, model: str, accepted: Accepted) -> None:
        self.chat, self.prompt_tokens = chat, accepted.prompt_tokens
        self.head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self.totals = [Delta(index) for index in range(accepted.choices)]
        self._begun: set[int] = set()

    @property
    def complete(self) -> bool:
        return all(total.finish_reason for total in self.totals)

    @property
    def usage(self) -> JsonDict:
        own = sum(total.tokens for total in self.totals)
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": own, "total_tokens": self.prompt_tokens + own}

    def add(self, delta: Delta) -> None:
        before = self.totals[delta.index]
        texts = {"content": before.content + delta.content, "reasoning": before.reasoning + delta.reasoning}
        self.totals[delta.index] = replace(delta, **texts)  # type: ignore[arg-type]

    def body(self) -> JsonDict:
        choices = [self._choice(total, "message") for total in self.totals]
        kind = "chat.completion" if self.chat else "text_completion"
        return self.head | {"object": kind, "choices": choices, "usage": self.usage}

    def chunk(self, delta: Delta | None) -> JsonDict:
        """The chunk of a delta, or with None the one that holds the usage."""
        found = {"choices": [self._choice(delta, "delta")]} if delta else {"choices": [], "usage": self.usage}
        return self.head | {"object": "chat.completion.chunk" if self.chat else "text_completion"} | found

    def _choice(self, delta: Delta, key: str) -> JsonDict:
        choice = {"index": delta.index, "finish_reason": delta.finish_reason, "logprobs": None}
        if not self.chat:
            return choice | {"text": delta.content}
        message: JsonDict = {"content": delta.content or (None if delta.calls else "")}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                _call(call) | ({"index": i} if key == "delta" else {}) for i, call in enumerate(delta.calls)
            ]
        return choice | {key: message} | ({} if delta.confidence is None else {"confidence": delta.confidence})


def _call(call: JsonDict) -> JsonDict:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": uuid4().hex[:9], "type": "function", "function": function}  # Mistral's templates insist on nine
