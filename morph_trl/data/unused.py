"""Finding the columns and nested keys of a dataset that reach neither the trained text nor a reward."""

import dis
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice

from datasets import Dataset

from morph_trl.data.batches import iter_rows
from morph_trl.data.examples import RowEncoder
from morph_trl.data.layouts.lineage import Lineage
from morph_trl.data.names import NESTED_COLUMNS, RAW_PROMPT
from morph_trl.data.settings import SAMPLE_ROWS, SFT, Settings, form_of, kind_of
from morph_trl.data.summary import STREAM_SAMPLE
from morph_trl.feature import Components, Rows
from morph_trl.methods import Method
from morph_trl.utils.logging import logger, printable
from morph_trl.utils.types import Json, JsonDict, Row, Tokenizer

_CHAT = ("tools", "chat_template_kwargs", RAW_PROMPT)
_VERDICTS = ("label", "correct")
# The columns that training reads, by `form_of`.
_READ = {
    "tokens": ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths"),
    "text": _VERDICTS,
    "prompt_completion": ("prompt", "completion", *_VERDICTS, *_CHAT),
    "messages": ("messages", "conversations", *_VERDICTS, *_CHAT),
    "preference": ("prompt", "chosen", "rejected", "conversations", "ref_chosen_logps", "ref_rejected_logps", *_CHAT),
    "prompt": ("prompt", *_CHAT),
}
_TURN_KEYS = {"role", "from", "content", "value", "tool_calls", "weight", "malformed"}
_PLAIN_TURNS = "List({'role': Value('string'), 'content': Value('string')})"
_PROBES = 8  # rows that are rendered with and without a key
_SHOWN = 20


@dataclass
class UnusedNames:
    """Unused columns and keys, with a warning for each that looks like a target, a verdict, options or reasoning."""

    names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self) -> str:
        more = f" and {len(self.names) - _SHOWN:,} more" if len(self.names) > _SHOWN else ""
        return printable(f"unused columns and keys: {', '.join(name[:60] for name in self.names[:_SHOWN])}{more}")

    def log(self) -> None:
        if self.names:
            logger.info(self.note())
        for warning in self.warnings:
            logger.warning(warning)


def reward_columns(rewards: Iterable[Callable], columns: Collection[str]) -> set[str]:
    """The `columns` that a reward function takes as parameters; all of them if one uses its `**kwargs`."""
    read: set[str] = set()
    for reward in filter(callable, rewards):  # a reward model may be given by name
        function = inspect.unwrap(reward) if inspect.isroutine(reward) else type(reward).__call__
        if not inspect.isfunction(function) and not inspect.ismethod(function):
            return set(columns)
        spec = inspect.getfullargspec(function)
        values = (instruction.argval for instruction in dis.get_instructions(function))
        if spec.varkw and any(spec.varkw in (value if isinstance(value, tuple) else [value]) for value in values):
            return set(columns)
        read.update(spec.args, spec.kwonlyargs)
    return read.intersection(columns)


def component_columns(components: Components) -> set[str]:
    """The columns that an adapter's components train on."""
    return {"skill_token" if own.learns_from == "skills" else own.learns_from for own in components.values()}


def log_unused_in_reading(dataset: Rows) -> None:
    """Log what no trainer can use: the keys that the reader dropped, and a target column next to plain text."""
    lineage = Lineage.from_description(dataset.info.description)
    unused = UnusedNames(lineage.dropped, _key_warnings(lineage.dropped))
    if kind_of(dataset.column_names) == "text":
        unused.warnings += find_unused(dataset, None, SFT, Settings()).warnings
    unused.log()


def find_unused(
    dataset: Rows,
    tokenizer: "Tokenizer | None",
    method: Method | str,
    settings: Settings,
    also_read: Collection[str] = (),
    unrendered: Iterable[str] = (),
) -> UnusedNames:
    """The columns and keys that `method` leaves unused under the tokenizer's template.

    `also_read` are the columns that rewards and features use, and `unrendered` the keys that the template is known to
    ignore. Names are the source's if the dataset comes from `read_dataset`. Of a stream, only the first rows count.
    """
    lineage, dataset = Lineage.from_description(dataset.info.description), dataset.with_format(None)
    rows = list(islice(dataset, SAMPLE_ROWS))
    columns = list(dataset.column_names or (rows[0] if rows else ()))
    form = form_of(columns, method, settings.dataset_text_field)
    read = {*_READ[form], *also_read, *settings.carried, *([settings.dataset_text_field] if form == "text" else ())}
    read |= {"system"} if "conversations" in read.intersection(columns) else set()
    read -= {name for name in _VERDICTS if any(not isinstance(row.get(name), bool | None) for row in rows)}
    # The reader may have joined a prompt and its completion into `messages`, or read `text`.
    joined = {"prompt", "completion"}.difference(columns) if form in ("messages", "text") else set()
    used = {name for column in read | joined for name in lineage.sources.get(column, ())}
    trained = [column for column in columns if column in NESTED_COLUMNS and column in read]
    graded = (form == "prompt" and not set(also_read).isdisjoint(columns)) or any(
        name in columns for name in _VERDICTS if name in read
    )

    origins: dict[str, str] = {}  # for each unused name in the source, the dataset column that holds it
    for column in columns:
        for name in lineage.sources.get(column, [column]) if column not in read else ():
            if name not in used:
                origins.setdefault(name, column)
    keys = (*lineage.dropped, *_unrendered_keys(dataset, tokenizer, form, settings, trained))
    keys = tuple(key for key in dict.fromkeys(keys) if key not in origins)
    warnings = []
    if origins:
        from morph_trl.data.suspects import column_warning

        text = trained or [settings.dataset_text_field]
        warnings = [column_warning(name, column, form, lineage, rows, text, graded) for name, column in origins.items()]
    # `unrendered` keys get no warning here: other rows may use them, and the summary counts their rows.
    names = [*origins, *keys, *(key.rpartition(".")[2] for key in unrendered)]
    return UnusedNames(list(dict.fromkeys(names)), list(dict.fromkeys([*filter(None, warnings), *_key_warnings(keys)])))


def _key_warnings(keys: Collection[str]) -> list[str]:
    if not keys:
        return []
    from morph_trl.data.suspects import key_warning

    return list(filter(None, map(key_warning, keys)))


def _unrendered_keys(
    dataset: Rows,
    tokenizer: "Tokenizer | None",
    form: str,
    settings: Settings,
    trained: list[str],
) -> Iterator[str]:
    """The keys of turns, parts, calls and tools whose removal changes neither the text nor its loss mask."""
    features = dataset.features or {}
    plain = (_PLAIN_TURNS, "Value('string')")
    if tokenizer is None or not any(name == "tools" or str(features.get(name)) not in plain for name in trained):
        return
    holders: dict[str, list[Row]] = defaultdict(list)
    for row in iter_rows(dataset) if isinstance(dataset, Dataset) else islice(dataset, STREAM_SAMPLE):
        row = {name: row[name] for name in (*trained, "chat_template_kwargs") if name in row}
        if isinstance(row.get("tools"), str):
            with suppress(ValueError):
                row["tools"] = json.loads(row["tools"])
        for key in dict.fromkeys(key for _, key in _optional_keys(row)):
            if len(holders[key]) < _PROBES:
                holders[key].append(row)
    encoder = RowEncoder(tokenizer, form, replace(settings, max_length=None, media=()), False)
    for key, rows in holders.items():
        if not any(_matters(encoder, row, key) for row in rows):
            yield key


def _matters(encoder: RowEncoder, row: Row, key: str) -> bool:
    """Whether removing `key` changes how the row is encoded."""
    without = deepcopy(row)
    for holder, found in list(_optional_keys(without)):
        if found == key:
            holder.pop(key, None)
    before, after = encoder([row, without])
    return (before.digest, before.left_out) != (after.digest, after.left_out)


def _optional_keys(row: Row) -> Iterator[tuple[JsonDict, str]]:
    """Yield (object, key) for each key in the row's turns and tools that not every template reads."""

    def objects(value: Json) -> list[JsonDict]:
        return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]

    levels: list[tuple[JsonDict, Collection[str]]] = []
    functions = objects(row.get("tools"))
    for turn in (turn for name in NESTED_COLUMNS if name != "tools" for turn in objects(row.get(name))):
        levels.append((turn, _TURN_KEYS))
        if turn.get("role") != "tool":
            levels += [(part, ("type", "text")) for part in objects(turn.get("content"))]
        functions += objects(turn.get("tool_calls"))
    for outer in functions:
        levels += [
            (item, ("type", "function", "name", "arguments")) for item in [outer, *objects(outer.get("function"))]
        ]
    return ((item, key) for item, always in levels for key in item if key not in always and item[key] is not None)
