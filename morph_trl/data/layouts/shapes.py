"""Recognizing a record's shape (Alpaca, ShareGPT, messages, pairs...) and converting it to one of TRL's dataset types.

For example, {"instruction": "Add.", "input": "1, 2", "output": "3"} becomes a conversational `prompt` and `completion`.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from morph_trl.data.formats.json_values import CHATML
from morph_trl.data.hooks import normalize_row
from morph_trl.data.layouts.lineage import Lineage, RecordColumns
from morph_trl.data.layouts.turns import as_text, as_tools, decode_json, parse_chatml, parse_messages, parts_as_text
from morph_trl.data.names import CONVERSATIONS, GOLD, LABELS, PAIRS, PROMPTS, RESPONSES, fold, has_provider_columns
from morph_trl.data.patterns import fill, pattern_fields
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.utils.types import Json, JsonDict, Message, Row

SKILL_PROMPT = "You are a specialized module. Use the skill marker {skill}."
# Trainers read these columns, so one that is not used as such is renamed `source_<name>`.
_RESERVED = {"prompt", "completion", "messages", "conversations", "chosen", "rejected", "text", "label", "tools"}
_ALWAYS_TEXT = {*GOLD, "reference", "skill_token"}
_VERDICTS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "correct"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "incorrect", "wrong"), False),
}
# For lineage, the field that each column goes into. All others go into the prompt.
_FIELD_OF = {
    **dict.fromkeys((*RESPONSES, "reasoning_content"), "completion"),
    **dict.fromkeys(LABELS, "label"),
    **dict(zip(PAIRS, PAIRS[:2] * 2, strict=True)),
}
_PARTS = ("context", *PROMPTS)
_SHAPES = {"instruction": "alpaca", "question": "question_answer", "problem": "problem_solution"}
_TURNS_AS_JSON = re.compile(r'\[\s*\{\s*"(?:role|from|content)"\s*:.*\}\s*\]', re.DOTALL)
# Speaker labels that start an answer in a plain-text transcript, the most reliable first.
_SPEAKERS = (
    re.compile(r"\n(?:### ?)?(?:Assistant|ASSISTANT):|\[/INST\]|<\|im_start\|>assistant\n"),
    re.compile(r"(?<!\S)(?:Assistant|ASSISTANT|Response|Answer|Bot|AI|A):"),
)


class ParsedRow(NamedTuple):
    """A recognized record: the name of its `shape`, TRL's columns in `fields`, and all others in `extras`."""

    shape: str
    fields: Row
    extras: Row


def split_record(data: JsonDict) -> Iterator[JsonDict]:
    """The record, or one for each question of a SQuAD article or paragraph."""
    for key, inner in (("paragraphs", "qas"), ("qas", "question")):
        items = data.get(key)
        if items and isinstance(items, list) and all(isinstance(item, dict) and inner in item for item in items):
            outer = {name: value for name, value in data.items() if name != key}
            for item in items:
                yield from split_record(outer | item)
            return
    if data.get("qas") != []:  # a paragraph may have no question
        yield data


def recognise(
    data: Mapping[str, Json], columns: Mapping[str, str] | None = None, lineage: Lineage | None = None
) -> ParsedRow:
    """Convert a record, or raise BrokenRow. `columns` maps our names to the record's.

    `lineage` is updated with where each column went and which nested keys were dropped.
    """
    record = RecordColumns(data)
    if len(record) < len(data):
        raise BrokenRow("two columns differ only in letter case or spaces")
    aside = _apply_mapping(record, columns) if columns else {}
    _convert_provider_layout(record, columns or ())
    record.update(normalize_row(record))
    given = [key for key, value in record.items() if value is not None]
    shape, fields = _shape(record, columns or ())
    if columns and "reasoning_content" in columns:
        _add_reasoning(record, fields)
    if isinstance(options := record.get("chat_template_kwargs"), str):
        record["chat_template_kwargs"] = decode_json(options.strip() or None, "chat_template_kwargs")
    if "completion" in fields or "messages" in fields or "text" in fields:
        _label(record, fields)
    if "text" not in fields and (key := _first(record, ("tools", "functions"))):
        if tools := as_tools(record.pop(key), record.dropped):
            fields["tools"] = tools
    elif "text" not in fields:
        record.pop("tools", None)
    extras = {}
    for key, value in (aside | record).items():
        if value is not None:
            as_typed = key in _ALWAYS_TEXT and isinstance(value, int | float)
            name = f"source_{key}" if key in _RESERVED else key
            extras[name] = as_text(value, key) if as_typed else value
            record.copied(key, name)
    if lineage is not None:
        for key in given:
            if key not in record:
                record.copied(key, _FIELD_OF.get(key, "prompt"))
        lineage.add(record.copies, record.dropped)
    return ParsedRow(shape, fields, extras)


def _convert_provider_layout(record: RecordColumns, mapped: Collection[str]) -> None:
    """Rewrite other providers' layouts in place. `providers` is imported only for a record that may need it."""
    if has_provider_columns(tuple(record)) or isinstance(record.get("question"), dict):
        from morph_trl.data.layouts.providers import convert_columns

        convert_columns(record, mapped)
    if isinstance(system := record.get("system"), list | dict):
        if isinstance(system, dict) and "parts" in system:
            record.dropped += [key for key in system if key not in ("role", "parts")]
            system = system["parts"]
        record["system"] = parts_as_text(system, record.dropped, "\n\n")
    turns = record.get("messages")
    if turns and isinstance(turns, list) and isinstance(turns[-1], dict) and "candidates" in turns[-1]:
        from morph_trl.data.layouts.providers import convert_candidates

        convert_candidates(record)


def _apply_mapping(record: RecordColumns, columns: Mapping[str, str]) -> Row:
    """Rename columns in place. Remove and return those that would otherwise take precedence over the mapped ones."""
    _fill_patterns(record, columns)
    keys = {fold(key): key for key in record}
    sources = {target: keys[fold(source)] for target, source in columns.items() if fold(source) in keys}
    mapped = {target: record[source] for target, source in sources.items()}
    rivals: set[str] = set()
    for target in mapped:
        if target == "text" or target in CONVERSATIONS:
            rivals.update(PROMPTS, RESPONSES, CONVERSATIONS, PAIRS if target == "text" else ())
        elif target in PROMPTS and target != "input":
            rivals.update(PROMPTS[:-1], CONVERSATIONS)
        elif target in (*RESPONSES, *GOLD):
            rivals.update(RESPONSES if target in RESPONSES else (), CONVERSATIONS, PAIRS)
    aside, typed = {}, dict(record.typed)
    for key in list(record):
        if key in sources.values():
            if key not in GOLD:
                del record[key]
        elif key in mapped:
            aside[f"source_{key}"], record.typed[f"source_{key}"] = record.pop(key), typed[key]
        elif key in rivals:
            aside[key] = record.pop(key)
    record.update(mapped)
    record.typed |= {target: typed[source] for target, source in sources.items()}
    return aside


def _fill_patterns(record: RecordColumns, columns: Mapping[str, str]) -> None:
    """Add each pattern's text as a column of the pattern's own name. The columns that went into it are removed."""
    keys, used = {fold(key): key for key in record}, set[str]()
    for target, pattern in columns.items():
        if (fields := pattern_fields(pattern)) and fold(pattern) not in keys:
            text, sources = fill(pattern, record), [keys[fold(name)] for name in fields if fold(name) in keys]
            record.put(pattern, text, sources[0])
            used.update(sources)
            for source in sources:
                record.copied(source, _FIELD_OF.get(target, "prompt"))
    for key in used - {*GOLD}:
        if fold(key) not in map(fold, columns.values()):
            del record[key]


def _first(record: RecordColumns, names: tuple[str, ...], or_empty: bool = False) -> str | None:
    """The first of `names` that has a value. An empty string counts only with `or_empty`, as a last resort."""
    empty = None
    for name in names:
        value = record.get(name)
        if value == "":
            empty = empty or name
        elif value is not None:
            return name
    return empty if or_empty else None


def _shape(record: RecordColumns, mapped: Collection[str]) -> tuple[str, Row]:
    """The shape's name and TRL's columns. The columns used are removed from `record`."""
    if _first(record, PAIRS):
        return _pair(record, mapped)
    if (key := _first(record, CONVERSATIONS)) and not (_first(record, ("prompt",)) and _first(record, ("completion",))):
        shape = "messages" if key == "messages" else "sharegpt"
        messages = _with_system(parse_messages(record.pop(key), key, record.dropped), record, skill=False)
        if response := _first(record, RESPONSES) if messages[-1]["role"] != "assistant" else None:
            return shape, {"prompt": messages, "completion": _reply(_value(record.pop(response), response, record))}
        return shape, _conversation(messages)
    has_text = _first(record, ("text",))
    if _first(record, PROMPTS) and (not has_text or _first(record, (*RESPONSES, *GOLD)) or _first(record, ("prompt",))):
        return _exchange(record, mapped)
    if has_text or record.get("text") == "":
        text = as_text(record.pop("text"), "text")
        if text.lstrip().startswith(CHATML):
            return "chatml", _conversation(parse_chatml(text))
        return "text", {"text": text}
    if _first(record, PAIRS, or_empty=True):
        return _pair(record, mapped)
    if _first(record, PROMPTS, or_empty=True):
        return _exchange(record, mapped)
    if gap := next((name for name in (*CONVERSATIONS, *PROMPTS, "text") if name in record), None):
        raise BrokenRow(f"`{gap}` is null or empty")
    found = ", ".join(map(quote, list(record)[:12])) or "none"
    raise BrokenRow(
        f"no known shape has these columns: {found}; add the missing one, "
        "or name yours in `columns`, as in {'prompt': 'my_question', 'completion': 'my_answer'}"
    )


def _conversation(messages: list[Message]) -> Row:
    answered = any(message["role"] == "assistant" for message in messages)
    return {"messages" if answered else "prompt": messages}


def _value(value: Json, name: str, record: RecordColumns) -> str | list[Message]:
    """A cell that holds either text or messages."""
    if isinstance(value, str):
        return (
            parse_messages(value, name, record.dropped)
            if value[:1] == "[" and _TURNS_AS_JSON.fullmatch(value)
            else value
        )
    return parse_messages(value, name, record.dropped) if isinstance(value, list | dict) else as_text(value, name)


def _reply(value: str | list[Message]) -> list[Message]:
    if isinstance(value, str):
        return [{"role": "assistant", "content": value}]
    if value[0]["role"] != "assistant":
        raise BrokenRow(f"an answer must start with an assistant turn, not a {value[0]['role']} turn")
    return value


def _with_system(messages: list[Message], record: RecordColumns, skill: bool = True) -> list[Message]:
    if messages[0]["role"] == "system":
        return messages
    if key := _first(record, ("system_prompt", "system")):
        return [{"role": "system", "content": as_text(record.pop(key), key)}, *messages]
    if skill and _first(record, ("skill_token",)):
        record.copied("skill_token", "prompt")
        content = SKILL_PROMPT.format(skill=as_text(record["skill_token"], "skill_token"))
        return [{"role": "system", "content": content}, *messages]
    return messages


def _prompt(record: RecordColumns, key: str, parts: Collection[str], plain: bool) -> str | list[Message]:
    """The whole prompt. With `plain` it stays a string, unless it needs several turns or has tools."""
    prompt = _value(record.pop(key), key, record)
    if not isinstance(prompt, str):
        if any(_first(record, (name,)) for name in _PARTS if name in parts):
            if prompt[-1]["role"] != "user":
                raise BrokenRow(f"`{key}` must end with a user turn, which the other parts of the prompt join")
            prompt = [*prompt[:-1], {**prompt[-1], "content": _joined(prompt[-1]["content"], record, key, parts)}]
        return _with_system(prompt, record)
    prompt = _joined(prompt, record, key, parts)
    messages = _with_system([*_history(record), {"role": "user", "content": prompt}], record)
    for unused in ("system", "system_prompt", "input", "context"):
        if record.get(unused) == "":
            del record[unused]
    return prompt if plain and len(messages) == 1 and not _first(record, ("tools", "functions")) else messages


def _parts(mapped: Collection[str], trl: bool) -> set[str]:
    """The columns that are joined into the prompt. In TRL's own layout, only those that the user has `mapped`."""
    return {name for name in _PARTS if name in mapped or not (trl or name == "prompt")}


def _joined(text: str, record: RecordColumns, key: str, parts: Collection[str]) -> str:
    """`text` joined with the `parts` of `record`, which are consumed: a context goes before it, the others after."""
    before: list[str] = []
    after: list[str] = []
    for name in _PARTS:
        if name not in parts or not _first(record, (name,)):
            continue
        value = record.pop(name)
        for piece in value if name == "context" and isinstance(value, list) else [value]:
            piece = as_text(piece, name)
            # A `prompt` may contain the other columns already. A short match may be chance.
            if piece.strip() and not (key == "prompt" and piece in text and len(piece) >= min(20, len(text))):
                (before if name == "context" else after).append(piece)
    return "\n\n".join([*before, *([text] if text else []), *after])


def _history(record: RecordColumns) -> list[Message]:
    """Alpaca's earlier exchanges: a list of [question, answer]. Any other `history` is an ordinary column."""
    history = record.get("history")
    if not isinstance(history, list):
        return []
    del record["history"]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return parse_messages(history, "history", record.dropped)
    turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": as_text(content, "history")} for role, content in turns]


def _exchange(record: RecordColumns, mapped: Collection[str]) -> tuple[str, Row]:
    """A prompt with its completion, or a prompt alone."""
    # Next to `instruction` and `output`, a `prompt` repeats the same text inside a template.
    alpaca = _first(record, ("instruction",)) and not _first(record, ("completion",))
    key = "instruction" if alpaca else str(_first(record, PROMPTS, or_empty=True))
    if key == "input" and record.get("instruction", "") is None:
        raise BrokenRow("`instruction` is null")
    # Next to TRL's `prompt`, an `answer` or a `solution` is the reference for a reward.
    answers = RESPONSES if key == "prompt" else (*RESPONSES, *GOLD)
    response = _first(record, RESPONSES, or_empty=True) or _first(record, answers, or_empty=True)
    if response is None:
        if _first(record, PAIRS, or_empty=True):
            return _pair(record, mapped)
        if gap := next((name for name in (*answers, *PAIRS) if name in record), None):
            raise BrokenRow(f"`{gap}` is null")
        return "prompt", {"prompt": _prompt(record, key, _parts(mapped, key == "prompt"), plain=key == "prompt")}
    completion = _value(record[response] if response in GOLD else record.pop(response), response, record)
    record.copied(response, "completion")
    own = (key, response) == ("prompt", "completion")
    prompt = _prompt(record, key, _parts(mapped, own), plain=own and isinstance(completion, str))
    shape = "prompt_completion" if own else _SHAPES.get(key, "morph")
    return shape, {"prompt": prompt, "completion": completion if isinstance(prompt, str) else _reply(completion)}


def _pair(record: RecordColumns, mapped: Collection[str]) -> tuple[str, Row]:
    openai = _first(record, PAIRS[2:]) is not None
    chosen, rejected = (_value(record.pop(name, None), name, record) for name in (PAIRS[2:] if openai else PAIRS[:2]))
    plain = isinstance(chosen, str) and isinstance(rejected, str)
    shape = "openai_preference" if openai else "preference"
    prompt: str | list[Message] | None = None
    if isinstance(record.get("input"), dict) and "messages" in record["input"]:
        record.update(record.pop("input"))
    key = _first(record, PROMPTS, or_empty=True)
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        # Both sides are whole conversations, and what they share is the prompt.
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        if shared:
            prompt, chosen, rejected = _with_system(chosen[:shared], record), chosen[shared:], rejected[shared:]
            # A `prompt` column usually repeats it. One that differs is kept as an extra.
            if record.get("prompt") in (None, "", prompt, *(turn["content"] for turn in prompt)):
                record.pop("prompt", None)
    elif key is None and (turns := _first(record, CONVERSATIONS)):
        prompt = _with_system(parse_messages(record.pop(turns), turns, record.dropped), record)
        shape = shape if turns == "messages" else "sharegpt_preference"
    elif key is not None:
        prompt = _prompt(record, key, _parts(mapped, key == "prompt"), plain=plain and key in ("prompt", "question"))
    elif isinstance(chosen, str) and isinstance(rejected, str) and not any(name in record for name in PROMPTS):
        cut = _prompt_end(os.path.commonprefix([chosen, rejected]))
        if cut > 0:
            return "implicit_preference", {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}
    if prompt is None:
        raise BrokenRow("the pair has no prompt, and its two sides do not start with the same one")
    if isinstance(prompt, str):
        return shape, {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    return shape, {"prompt": prompt, "chosen": _reply(chosen), "rejected": _reply(rejected)}


def _prompt_end(shared: str) -> int:
    """Where the prompt ends in the common prefix of a pair: after the last speaker label, or else at the last space."""
    for speaker in _SPEAKERS:
        if ends := [found.end() for found in speaker.finditer(shared)]:
            return ends[-1]
    return max(shared.rfind(space) for space in " \n")


def _add_reasoning(record: RecordColumns, fields: Row) -> None:
    """Move the column that the user mapped to `reasoning_content` into the last answer."""
    name = "completion" if "completion" in fields else "messages"
    if name not in fields or record.get("reasoning_content") is None:
        return
    if isinstance(fields[name], str):
        fields |= {"prompt": [{"role": "user", "content": fields["prompt"]}], name: _reply(fields[name])}
    if reasoning := as_text(record.pop("reasoning_content"), "reasoning_content"):
        next(turn for turn in reversed(fields[name]) if turn["role"] == "assistant")["reasoning_content"] = reasoning


def _label(record: RecordColumns, fields: Row) -> None:
    """Move the row's good/bad verdict into `label`. An unknown value might mean "bad", so it is an error."""
    for name in LABELS:
        if (value := record.get(name)) is None:
            continue
        word = str(value).strip().lower()
        if "text" in fields and word not in ("true", "false"):
            continue  # next to a text, 0 and 1 are class ids
        if word and word not in _VERDICTS:
            raise BrokenRow(
                f"`{name}` must be true or false, not {quote(value)}; "
                f"if it is no verdict on the answer, rename it in `columns`, as in {{'category': '{name}'}}"
            )
        del record[name]
        if word:
            fields["label"] = fields.get("label", True) and _VERDICTS[word]
