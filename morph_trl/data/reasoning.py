"""An assistant turn's reasoning, which datasets store under a key or inline as `<think>...</think>`."""

import re
from dataclasses import dataclass

from morph_trl.utils.types import Message, Tokenizer

# Transformers passes the reasoning to a template under each of these names.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class ReasoningTags:
    """The tags in which a model family writes its reasoning."""

    open: str
    close: str
    inside: str = ""  # whitespace on both sides of the reasoning
    after: str = ""  # whitespace before the answer

    def block(self, reasoning: str) -> str:
        return f"{self.open}{self.inside}{reasoning}{self.inside}{self.close}{self.after}"

    def split(self, turn: Message) -> tuple[str, str]:
        """A turn's reasoning, from its key and its content, and the answer. The opening tag is optional."""
        head, closed, answer = turn["content"].rpartition(self.close)
        inline = head.strip().removeprefix(self.open).strip()
        return "\n".join(filter(None, [keyed_reasoning(turn), inline])), answer.lstrip() if closed else answer

    def continuing(self, prompt: str, text: str) -> str:
        """Append `text`, which starts with the opening tag, to a `prompt` that may already end with that tag."""
        if not prompt.rstrip().endswith(self.open):
            return prompt + text
        text = text.lstrip().removeprefix(self.open)
        return prompt + text.removeprefix(prompt[len(prompt.rstrip()) :])


THINK = ReasoningTags("<think>", "</think>", "\n", "\n\n")
# Qwen3, DeepSeek-R1 and most others; Mistral; Gemma 4.
REASONING_TAGS = (THINK, ReasoningTags("[THINK]", "[/THINK]"), ReasoningTags("<|channel>thought", "<channel|>", "\n"))


def keyed_reasoning(turn: Message) -> str:
    """The reasoning that a turn holds under one of `REASONING_KEYS`."""
    for key in REASONING_KEYS:
        if key in turn and isinstance(text := turn[key], str) and text.strip():
            return text.strip()
    return ""


def without_reasoning(turn: Message, content: str) -> Message:
    """A copy of `turn` with this `content` and no reasoning key."""
    return {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": content}


# Replacements for each family's tags. A header may be cut short, as in a streamed answer.
_AS_THINK = (
    (re.compile(r"<\|channel\|>analysis<\|message\|>(.*?)<\|end\|>", re.DOTALL), r"<think>\1</think>"),
    (re.compile(r"<\|channel\|>analysis<\|message\|>|\[THINK\]|<\|channel>(?:thought\n?|\w*\Z)"), "<think>"),
    (re.compile(r"\[/THINK\]|<channel\|>"), "</think>"),
    (re.compile(r"<\|(?:start|channel)\|>.*?(?:<\|message\|>|(?=<think>)|\Z)", re.DOTALL), ""),
)
_MARKS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|channel|>")


def with_think_tags(text: str) -> str:
    """Replace a model's own reasoning tags by `<think>` and `</think>`, in text decoded with special tokens."""
    for pattern, replacement in _AS_THINK:
        text = pattern.sub(replacement, text)
    return text


def decode_completion(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decode `ids` without special tokens, with any reasoning between `<think>` and `</think>`.

    gpt-oss, Gemma 4 and Mistral mark reasoning with special tokens. Skipping those would merge it with the answer.
    """
    text, plain = tokenizer.decode(ids), tokenizer.decode(ids, skip_special_tokens=True)
    if all(text.count(mark) == plain.count(mark) for mark in _MARKS):
        return plain
    text = with_think_tags(text)
    for token_id in set(ids):
        token = tokenizer.decode([token_id])
        is_kept = not token.strip() or token in (THINK.open, THINK.close)
        if not is_kept and not tokenizer.decode([token_id], skip_special_tokens=True):
            text = text.replace(token, "")
    return text
