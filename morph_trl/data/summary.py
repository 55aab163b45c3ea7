"""The statistics and problems that preparing a dataset found."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from datasets import Dataset

from morph_trl.data.problems import Problem
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict

Locate = Callable[[int], tuple[str | None, int | None]]

# The number of rows of a stream that are checked before training.
STREAM_SAMPLE = 1000
# Warn of length bias if the chosen answer is the longer in this share of at least this many pairs.
LONGER_SHARE, LONGER_PAIRS = 0.9, 10
# The integer columns of the table of encoded rows.
STAT_COLUMNS = ("length", "tokens", "trained", "row_digest", "question_digest", "longer")
# The most problems listed per kind. All are counted.
MAX_LISTED = 100
PHRASES = {
    "broken": "broken",
    "bad_label": "labelled as bad",
    "wrong": "labelled as bad, which train the verifier only",
    "empty": "empty",
    "equal": "with equal sides",
    "cut_off": "with the answer beyond max_length",
    "cut_media": "with an image or a video cut off by max_length",
    "cut": "cut short by max_length",
    "duplicate": "repeating an earlier row",
    "in_eval": "also in the evaluation data",
    "empty_prompt": "with an empty prompt",
    "empty_turn": "with an empty assistant turn, which is not trained",
    "placeholder": "with a placeholder but no file",
    "rewritten": "with text that the template drops or changes",
    "dropped": "with a tool, a call or a result that the template drops",
    "unused_key": "with a key that the template does not read",
    "special_token": "with a special token in their text",
    "prefill": "whose prompt ends with an assistant turn, which is continued",
    "thinking_set": "with `enable_thinking` set to fit the answer",
    "prompt_differs": "whose prompt the template ends differently at inference",
    "scored_result": "with a tool's result inside an answer, which DPO scores as if the model wrote it",
    "unscored_call": "with a tool call before the labelled answer, which KTO does not train",
    "as_text": "with tools or a system turn written as text, because the template cannot show them",
}


@dataclass
class Summary:
    """What preparing a dataset found. Every row is either kept or counted in `left_out`.

    Attributes:
        method: The method's name.
        form: The columns that are trained on; see `settings.form_of`.
        left_out: The number of dropped rows by reason, a key of `PHRASES`.
        warnings: Likewise, for rows that are kept.
        lengths: Each row's number of tokens before truncation.
        indices: The indices of the kept rows.
        sizes: Each kept row's number of tokens, after truncation and over both sides of a pair.
        unused: The keys that the chat template does not read.
        template_kwargs: The `chat_template_kwargs` that all rows share.
        sampled: Whether only the first rows of a stream were examined.
    """

    method: str
    form: str
    template: str
    max_length: int | None
    rows: int = 0
    kept: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, int), repr=False)
    indices: np.ndarray = field(default_factory=lambda: np.zeros(0, int), repr=False)
    sizes: np.ndarray = field(default_factory=lambda: np.zeros(0, int), repr=False)
    added_tokens: list[int] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    template_kwargs: JsonDict = field(default_factory=dict)
    sampled: bool = False

    @property
    def trained_share(self) -> float:
        """The share of the kept tokens that carry loss."""
        return self.trained_tokens / self.tokens if self.tokens else 0.0

    def histogram(self, bins: int = 10) -> list[dict[str, int]]:
        """Row counts in equal ranges of length, both ends included. The last range extends to any outliers."""
        if not self.lengths.size:
            return []
        low, longest = int(self.lengths.min()), int(self.lengths.max())
        width = (int(np.percentile(self.lengths, 99)) - low) // bins + 1
        counts = np.bincount(np.minimum((self.lengths - low) // width, bins))
        highs = [low + index * width - 1 for index in range(1, len(counts))] + [longest]
        return [
            {"low": low + index * width, "high": high, "rows": int(count)}
            for index, (high, count) in enumerate(zip(highs, counts, strict=True))
        ]

    def short(self) -> str:
        """The summary that every run logs first."""
        rows = f"the stream's first {self.rows:,}" if self.sampled else f"{self.rows:,}"
        lines = [
            f"{self.method.upper()} data: {self.kept:,} of {rows} rows kept ({self.form}, template: {self.template})"
        ]
        if self.lengths.size:
            share = "" if self.form == "prompt" else f", {self.trained_share:.0%} trained"
            lengths = f"median length {int(np.median(self.lengths)):,}, longest {int(self.lengths.max()):,}"
            lines.append(f"  {self.tokens:,} tokens{share}; {lengths}")
        for title, counts in (("left out", self.left_out), ("kept", self.warnings)):
            for kind, count in counts.items():
                first = next((problem for problem in self.problems if problem.kind == kind), None)
                where = f" (first: {place(first)})" if first else ""
                lines.append(f"  {title}: {count:,} {PHRASES[kind]}{where}")
        return "\n".join(lines + [f"  {note}" for note in self.notes])

    def check(self) -> None:
        """Raise MorphError if a problem is an error."""
        errors = [problem for problem in self.problems if problem.error]
        if broken := [problem for problem in errors if problem.kind == "broken"]:
            lines = "".join(f"\n  {place(problem)}: {problem.message}" for problem in broken[:5])
            raise MorphError(
                f"{self.left_out['broken']:,} of {self.rows:,} rows cannot be prepared:{lines}\n"
                "Correct them, choose another `template`, or leave them out with `skip_broken`."
            )
        if errors:
            raise MorphError(errors[0].message)

    def nothing_left(self) -> str:
        """The error message for a dataset of which no row is kept."""
        reasons = ", ".join(f"{count:,} {PHRASES[kind]}" for kind, count in self.left_out.items())
        message = f"No row {'at the start of the stream ' if self.sampled else ''}is left to train on: {reasons}."
        if self.left_out["cut_off"]:
            message += (
                f" max_length is {self.max_length}, but the shortest row needs {self.lengths.min()} tokens."
                f" Set max_length to {self.lengths.max()} to fit them all."
            )
        return message


def place(problem: Problem) -> str:
    """`file:line`, or the row's number in a dataset that has no file."""
    if problem.file is None:
        return "all rows" if problem.line is None else f"row {problem.line}"
    return problem.file if problem.line is None else f"{problem.file}:{problem.line}"


def fill_summary(
    table: Dataset, summary: Summary, skip_broken: bool, locate: Locate | None, questions: np.ndarray
) -> None:
    """Fill in `summary` from the encoded rows. `questions` are the digests of the evaluation prompts."""
    arrow = table.data
    numbers = {name: arrow.column(name).to_numpy() for name in STAT_COLUMNS}
    keep = np.ones(len(table), bool)

    def where(index: int) -> tuple[str | None, int | None]:
        return locate(index) if locate else (None, index + 1)

    def report(index: int, kind: str, message: str, counts: Counter[str]) -> None:
        counts[kind] += 1
        if counts[kind] <= MAX_LISTED and kind not in ("as_text", "thinking_set", "wrong"):
            error = kind == "broken" and not skip_broken
            summary.problems.append(Problem(*where(index), kind, message, error))

    notes = (
        pair
        for batch in table.select_columns(["left_out", "notes"]).iter(10_000)
        for pair in zip(batch["left_out"], batch["notes"], strict=True)
    )
    for index, (left_out, found) in enumerate(notes):
        if found:
            keep[index] = not left_out
            for kind, message in json.loads(found).items():
                report(index, kind, message, summary.left_out if left_out else summary.warnings)
                if kind in ("unused_key", "rewritten"):  # their messages quote the keys
                    summary.unused += [name for name in message.split("`")[1::2] if name not in summary.unused]

    kept = np.flatnonzero(keep)
    variants = [json.loads(text) for text in arrow.column("options").filter(keep).unique().to_pylist()] or [{}]
    summary.template_kwargs = {k: v for k, v in variants[0].items() if all(own.get(k) == v for own in variants)}
    if shared := ", ".join(f"{name}={value!r:.60}" for name, value in summary.template_kwargs.items()):
        summary.notes.append(f"every row has {shared}: training saves that as the chat template's default")
    _, first, group = np.unique(numbers["row_digest"][kept], return_index=True, return_inverse=True)
    for position in np.flatnonzero(first[group] != np.arange(len(kept))):
        message = ""
        if summary.warnings["duplicate"] < MAX_LISTED:
            file, line = where(int(kept[first[group[position]]]))
            message = f"a duplicate of {f'{file}:' if file else 'row '}{line}"
        report(int(kept[position]), "duplicate", message, summary.warnings)
    for row in kept[np.isin(numbers["question_digest"][kept], questions)]:
        report(int(row), "in_eval", "the prompt is in the evaluation data too", summary.warnings)

    summary.rows, summary.kept, summary.indices = len(table), len(kept), kept
    summary.tokens, summary.trained_tokens = int(numbers["tokens"][kept].sum()), int(numbers["trained"][kept].sum())
    summary.sizes = numbers["tokens"][kept]
    summary.lengths = numbers["length"][numbers["length"] > 0]
    if len(kept) >= LONGER_PAIRS and (share := (numbers["longer"][kept] > 0).mean()) >= LONGER_SHARE:
        message = f"the chosen answer is the longer in {share:.0%} of pairs: the model may learn length, not quality"
        summary.problems.append(Problem(None, None, "length_bias", message, False))
        summary.notes.append(message)
    if not len(kept):
        summary.problems.append(Problem(None, None, "nothing_left", summary.nothing_left(), True))
