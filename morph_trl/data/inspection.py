"""The report of `morph-trl inspect`: what reading and tokenizing a source found, with decoded examples."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby

from datasets import Dataset

from morph_trl.data.attachments import IMAGES, MEDIA
from morph_trl.data.hooks import data_feature, data_features, used_attachments
from morph_trl.data.masks import IGNORE
from morph_trl.data.prepare import survey
from morph_trl.data.problems import Problem
from morph_trl.data.read import ReadResult
from morph_trl.data.settings import SAMPLE_ROWS, Settings, data_method, default_method
from morph_trl.data.summary import Summary
from morph_trl.data.templates import as_conversations, encode_prompt, stop_token_ids
from morph_trl.data.unused import UnusedNames, find_unused, reward_columns
from morph_trl.methods import Method
from morph_trl.utils.types import JsonDict, Row, Tokenizer

# Warnings about kept rows that would teach something other than what they say.
_MISLEADING = ("dropped", "empty_prompt", "special_token")


def method_for(kind: str | None) -> str:
    """The method that trains on a type of dataset."""
    return default_method(kind).name


def decode_spans(tokenizer: Tokenizer, ids: list[int], labels: list[int]) -> list[JsonDict]:
    """Decode a sequence into runs of text that are trained or not."""
    found: list[JsonDict] = []
    end = shown = 0
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    if max(ids, default=0) >= MEDIA:
        decode = partial(data_feature(IMAGES).decode, decode)
    for trained, run in groupby(label != IGNORE for label in labels):
        end += len(list(run))
        # Decode from the start each time, since a decoder may drop a leading space.
        text = decode(ids[:end])
        found.append({"text": text[shown:], "trained": trained})
        shown = len(text)
    return found


def inspect_reading(
    reading: ReadResult,
    tokenizer: Tokenizer,
    method: Method | str,
    settings: Settings,
    show: int,
    eval_dataset: Dataset | None = None,
    rewards: Sequence[Callable] = (),
) -> JsonDict:
    """The report as JSON, with `show` examples. `rewards` are the reward functions, if the method has any."""
    method, problems, unused = data_method(method), list(reading.problems), UnusedNames()
    summary, examples = Summary(method.name, "", "none", settings.max_length), []
    reading = reading.unpaired() if method.labelled else reading
    if len(reading.dataset):
        prepared, summary = survey(
            reading.dataset, tokenizer, method, settings, locate=reading.locate, eval_dataset=eval_dataset
        )
        read = reward_columns(rewards, reading.dataset.column_names)
        if method.supervised:  # these columns then switch on the components that read them
            read.update(used_attachments(reading.dataset.column_names))
        unused = find_unused(reading.dataset, tokenizer, method, settings, read, summary.unused)
        problems += [Problem(None, None, "unused", warning, False) for warning in unused.warnings]
        # `as_conversations` decides from a sample of rows, so take more than are shown.
        first = prepared.select(range(min(max(show, SAMPLE_ROWS), len(prepared)))) if len(prepared) else []
        if method.generates:
            first = as_conversations(first, tokenizer, settings.template)
        for index, row in zip(summary.indices[:show], first, strict=False):
            file, line = reading.locate(int(index))
            examples.append({"file": file, "line": line, **_example(tokenizer, row, method, settings)})
    elif not any(problem.error for problem in problems):
        problems.append(Problem(reading.source, None, "nothing_left", "there is no row to train on", True))
    for feature in data_features(reading.dataset.column_names):
        feature.inspect(reading.dataset, method, summary, reading.source)
    problems += summary.problems
    problems.sort(key=lambda problem: (not problem.error, problem.file or "", problem.line or 0))
    unread = Counter({kind: reading.counts[kind] for kind in ("broken", "unreadable")})
    ok = not any(problem.error for problem in problems)
    return {
        "source": reading.source,
        "type": reading.kind,
        "shapes": reading.shapes,
        "encodings": reading.encodings,
        "method": method.name,
        "template": summary.template,
        "stop_tokens": tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)),
        "max_length": summary.max_length,
        "rows": reading.rows,
        "kept": summary.kept,
        "left_out": dict(unread + summary.left_out),
        "warnings": dict(summary.warnings),
        "tokens": summary.tokens,
        "trained_tokens": summary.trained_tokens,
        "trained_share": summary.trained_share,
        "histogram": summary.histogram(),
        "notes": summary.notes,
        "problems": [asdict(problem) for problem in problems],
        "examples": examples,
        "unused": unused.names,
        "ok": ok,
        "ready": ok and not unused.warnings and not any(summary.warnings[kind] for kind in _MISLEADING),
    }


def _example(tokenizer: Tokenizer, row: Row, method: Method, settings: Settings) -> JsonDict:
    if method.supervised:
        sequences = {"text": decode_spans(tokenizer, row["input_ids"], row["labels"])}
    elif method.generates:
        ids = encode_prompt(tokenizer, row["prompt"], row.get("tools"), row.get("chat_template_kwargs"))
        sequences = {"prompt": decode_spans(tokenizer, ids, [IGNORE] * len(ids))}
    elif method.labelled:
        prompt, ids = row["prompt_ids"], (row["prompt_ids"] + row["completion_ids"])[settings.window]
        sequences = {
            "good" if row["label"] else "bad": decode_spans(tokenizer, ids, [IGNORE] * len(prompt) + ids[len(prompt) :])
        }
    else:
        prompt, window = row["prompt_ids"], settings.window
        sequences = {
            side: decode_spans(tokenizer, (prompt + ids)[window], ([IGNORE] * len(prompt) + ids)[window])
            for side, ids in (("chosen", row["chosen_ids"]), ("rejected", row["rejected_ids"]))
        }
    return {
        "text": "\n\n".join("".join(part["text"] for part in found) for found in sequences.values()),
        "trained": [part["text"] for found in sequences.values() for part in found if part["trained"]],
        "sequences": sequences,
    }
