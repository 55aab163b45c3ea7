"""Choosing a chat template, and encoding the prompt that a model sees under it.

A template is stored in `tokenizer.chat_template`, so it is saved and loaded with the tokenizer.
"""

import re
from collections.abc import Container, Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from morph_trl.data.batches import Batch, is_unformatted
from morph_trl.data.chat import (
    adapt_chat,
    as_messages,
    set_default_system,
    split_default_system,
    template_kwargs,
    turn_ending,
)
from morph_trl.data.masks import bos_ids, encode, render_prompt, with_bos
from morph_trl.data.names import ROLE_OF_COLUMN
from morph_trl.data.reasoning import decode_completion
from morph_trl.data.settings import SAMPLE_ROWS, check_template_name
from morph_trl.feature import Rows
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict, Message, Row, Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "user_assistant": (
        "{% for m in messages %}{{ (m['role'] | capitalize) + ': ' + m['content'] + '\\n' }}"
        "{% if m['role'] == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
    ),
    "qa": (
        "{% for m in messages %}{% if m['role'] == 'assistant' %}"
        "{{ 'A: ' + m['content'] + eos_token }}{% if not loop.last %}{{ '\\n' }}{% endif %}"
        "{% elif m['role'] == 'system' %}{{ m['content'] + '\\n\\n' }}"
        "{% else %}{{ ('Q' if m['role'] == 'user' else m['role'] | capitalize) + ': ' + m['content'] + '\\n' }}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ 'A:' }}{% endif %}"
    ),
    # The prompt brings its own language tags: `<vi>source<en>`.
    "translation": (
        "{% for m in messages %}{{ m['content'] }}{% if m['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
        "{% endfor %}"
    ),
}
# These enclose the Jinja that `tool_template.add_tool_support` puts before a template.
TOOLS_START, TOOLS_END = "{# tools as text #}", "{# end of tools as text #}"
_BOS = "{{ bos_token }}"
# The end of a preformatted prompt.
_HAND_FORMATTED = re.compile(r"(\n(### ?)?(Assistant|ASSISTANT|Response|A):|\[/INST\]|<\|im_start\|>assistant)\s*\Z")


def is_named(name: str | None) -> bool:
    """Whether `name` forces one template, whatever the data is."""
    return name == "model" or name in TEMPLATES


def apply_template(tokenizer: Tokenizer, name: str | None, conversational: bool, rows: Sequence[Row] = ()) -> list[int]:
    """Set the template on the tokenizer, and return the ids of the tokens that this added to the vocabulary.

    When "translation" is first set, the language tags in `rows` become tokens. Later calls add none, since the model's
    embeddings are fixed by then.
    """
    check_template_name(name)
    if name == "model" and not tokenizer.chat_template:
        raise MorphError("This model has no chat template of its own. Choose 'chatml', 'user_assistant' or 'qa'.")
    if name is None or name not in TEMPLATES:
        if tokenizer.chat_template or not conversational:
            return []
        name = "chatml"
    if name != "chatml" and tokenizer.eos_token is None:
        raise MorphError(f"The {name!r} template ends an answer with EOS. Set `tokenizer.eos_token`.")
    adds_bos = tokenizer.bos_token is not None and bos_ids(tokenizer) == [tokenizer.bos_token_id]
    tokens = _new_tags(tokenizer, rows) if name == "translation" else CHATML_TOKENS if name == "chatml" else ()
    opens = adds_bos or (name == "translation" and tokenizer.bos_token is not None)
    system, _ = split_default_system(tokenizer.chat_template)
    tokenizer.chat_template = (_BOS if opens else "") + TEMPLATES[name]
    if system:
        set_default_system(tokenizer, system)
    return add_tokens(tokenizer, tokens)


def _new_tags(tokenizer: Tokenizer, rows: Sequence[Row]) -> list[str]:
    from morph_trl.data.tags import tags_of

    tags = tags_of(rows)
    if not tags and any("prompt" in row for row in rows):
        logger.warning("The 'translation' template puts nothing between prompt and answer. Prompts need `<vi>…<en>`.")
    if template_name(tokenizer) != "translation":
        return tags
    if spelled := [tag for tag in tags if tag not in tokenizer.get_added_vocab()]:
        logger.warning(f"The model has no token for {' '.join(spelled)}, and reads such a tag as ordinary text.")
    return []


def add_tokens(tokenizer: Tokenizer, tokens: Iterable[str]) -> list[int]:
    """Make each of `tokens` a special token, and return the ids that are new to the vocabulary."""
    size = len(tokenizer)
    if missing := [token for token in tokens if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_special_tokens({"extra_special_tokens": missing}, replace_extra_special_tokens=False)
    return list(range(size, len(tokenizer)))


def template_name(tokenizer: Tokenizer) -> str:
    """The name of the template that the tokenizer holds."""
    if not tokenizer.chat_template:
        return "none"
    source = split_default_system(tokenizer.chat_template)[1]
    source = (source.partition(TOOLS_END)[2] if source.startswith(TOOLS_START) else source).removeprefix(_BOS)
    return next((name for name, text in TEMPLATES.items() if text == source), "model")


def stop_token_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end generation: EOS, and the one that ends a turn."""
    ids = [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        ids += tokenizer.convert_tokens_to_ids(list(turn_ending(tokenizer).stops))
    return [token for token in dict.fromkeys(ids) if token is not None]


def stop_at_end_of_turn(model: "PreTrainedModel", tokenizer: Tokenizer) -> None:
    """Make `model.generate` stop at the token that the template ends a turn with."""
    known = model.generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or [])
    if missing := [token for token in stop_token_ids(tokenizer) if token not in known]:
        model.generation_config.eos_token_id = known + missing


def text_and_end(tokenizer: Tokenizer, ids: list[int], stops: Container[int]) -> tuple[str, bool]:
    """A completion's text, without its stop token and with reasoning in `<think>` tags, and whether it stopped."""
    ended = bool(ids) and ids[-1] in stops
    return decode_completion(tokenizer, ids[:-1] if ended else ids).strip(), ended


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | list[Message],
    tools: Json = None,
    chat_template_kwargs: JsonDict | str | None = None,
    **defaults: Any,
) -> list[int]:
    """The ids that precede the completion in training. A string stays raw, and a conversation is templated.

    `tools` and `chat_template_kwargs` are a row's cells, and override `defaults`. A final assistant turn is left open
    for the model to continue.
    """
    if isinstance(prompt, str):
        return with_bos(encode(tokenizer, [prompt])[0], bos_ids(tokenizer))
    if not tokenizer.chat_template:
        raise MorphError("This model has no chat template. Choose one with `template`: chatml, user_assistant or qa.")
    chat = adapt_chat(tokenizer, as_messages(prompt, "user"), [], tools)
    text = render_prompt(tokenizer, chat, defaults | template_kwargs(chat_template_kwargs))
    return encode(tokenizer, [text])[0]


def wraps_prompts(rows: list[Row], tokenizer: Tokenizer, template: str | None) -> bool:
    """Whether string prompts like those in `rows` become a user turn. Under "auto", not if most are preformatted."""
    check_template_name(template)
    if template != "auto" or not tokenizer.chat_template:
        return is_named(template)
    plain = [row for row in rows if isinstance(row.get("prompt"), str)]
    markers = [token for token in tokenizer.get_added_vocab() if token.strip()]
    formatted = sum(
        bool(row.get("raw_prompt") or _HAND_FORMATTED.search(row["prompt"][-80:]))
        or any(marker in row["prompt"] for marker in markers)
        for row in plain
    )
    return 2 * formatted < len(plain)


def first_rows(dataset: Rows, count: int = SAMPLE_ROWS) -> list[Row]:
    """The first rows of a dataset or a stream."""
    return list(islice(dataset, count))


def columns_of(dataset: Rows) -> list[str]:
    """The column names; of a stream that declares none, the keys of its first row."""
    return list(getattr(dataset, "column_names", None) or next(iter(first_rows(dataset, 1)), ()))


def as_conversations(dataset: Rows, tokenizer: Tokenizer, template: str | None) -> Rows:
    """`dataset` with its plain-string prompts and answers as turns, if `wraps_prompts` says so."""
    rows = first_rows(dataset)
    if not rows or not isinstance(rows[0].get("prompt"), str) or not wraps_prompts(rows, tokenizer, template):
        return dataset
    return dataset.map(_batch_as_turns, batched=True) if is_unformatted(dataset) else dataset.map(_as_turns)


def _as_turns(row: Row) -> Row:
    return {
        column: [{"role": role, "content": row[column] or ""}]
        for column, role in ROLE_OF_COLUMN.items()
        if column in row and isinstance(row[column], str | None)
    }


def _batch_as_turns(batch: Batch) -> Batch:
    return {
        column: [_as_turns({column: cell}).get(column, cell) for cell in batch[column]]
        for column in ROLE_OF_COLUMN
        if column in batch and any(isinstance(cell, str | None) for cell in batch[column])
    }
