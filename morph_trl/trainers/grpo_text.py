"""GRPO's prompts as token ids and its completions as text, where TRL's would differ from SFT's and evaluation's."""

from typing import TypeAlias

from morph_trl.data.reasoning import THINK, decode_completion
from morph_trl.data.templates import encode_prompt
from morph_trl.rewards.completions import open_reasoning_tag
from morph_trl.utils.types import JsonDict, Kwargs, Tokenizer

Text: TypeAlias = str | list[JsonDict]  # a prompt or a completion: plain, or as messages


def encode_prompts(
    tokenizer: Tokenizer, prompts: list[Text], rows: list[JsonDict], schemas: list[JsonDict], options: Kwargs
) -> list[list[int]]:
    """TRL would ignore a row's `tools` and `chat_template_kwargs`, and close a prefill."""
    prompt_ids, previous, ids = [], None, []
    for prompt, row in zip(prompts, rows or [{}] * len(prompts), strict=True):
        if (prompt, row) != previous:  # a group repeats its prompt
            tools = row.get("tools") or schemas
            ids = encode_prompt(tokenizer, prompt, tools, row.get("chat_template_kwargs"), **options)
        prompt_ids.append(list(ids))
        previous = (prompt, row)
    return prompt_ids


def with_reasoning_tags(
    tokenizer: Tokenizer, prompt: Text, prompt_ids: list[int], ids: list[int], completion: Text
) -> Text:
    """Decode `completion` again, so that a reward can tell its reasoning from its answer.

    TRL's decoding skips the special tokens that mark reasoning. And where the prompt opened the block, reasoning
    that was cut off has no tag at all.
    """
    messages = [] if isinstance(prompt, str) else prompt
    if messages and (tokenizer.response_template or getattr(tokenizer, "response_schema", None)):
        return completion  # TRL has parsed it
    text = decode_completion(tokenizer, ids)
    prefill = str(messages[-1]["content"]) if messages and messages[-1]["role"] == "assistant" else ""
    opened = THINK.open in prefill.rpartition(THINK.close)[2] or open_reasoning_tag(tokenizer.decode(prompt_ids[-12:]))
    if opened and THINK.close not in text:
        text = THINK.open + text
    return [{"role": "assistant", "content": text}] if messages else text
