"""Classification of a user's own texts. The model answers with a label's words, and is held to the real labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from morph_trl.data.patterns import cell_text
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.rewards.completions import Completion, text_of
from morph_trl.tasks import scores
from morph_trl.tasks.base import Metrics, Tables, check_flag
from morph_trl.tasks.columns import Column
from morph_trl.tasks.labels import SEPARATORS, as_list, find_label_columns, find_separator, label_key, labels_in
from morph_trl.tasks.sourced import SkipRecord
from morph_trl.tasks.table import TableTask
from morph_trl.tasks.tfidf import tfidf_predictions
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict, Row

MAX_LABELS = 10_000
_CONFUSIONS = 10
Labels = frozenset[str]
_FEW_ROWS = 20  # of a label, on average


@dataclass(kw_only=True, eq=False)
class Classification(TableTask):
    """One label for each text, or any number of them.

    Args:
        labels: All labels. By default those in the training data.
        multi_label: Whether a text may have several labels, or none. By default, whether some row has several.
        separator: The character between the labels in one cell. By default `|`, `;` or `,`, if the cells show it.
    """

    name = "classification"
    max_new_tokens = 64  # for GRPO, which samples freely
    target_noun: ClassVar[str] = "the labels are"
    target_key: ClassVar[str] = "label"
    max_input_tokens: int | None = 512
    labels: list[Json] | None = None
    multi_label: bool | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.multi_label is not None:
            check_flag("multi_label", self.multi_label)
        if self.separator is not None and not (self.separator and isinstance(self.separator, str)):
            raise MorphError(f"The task option `separator` is a character such as '|', not {self.separator!r}.")
        if self.separator and self.multi_label is False:
            raise MorphError("`separator` stands between several labels, and `multi_label` is false. Keep one.")
        if self.labels is not None:
            plain = isinstance(self.labels, list) and all(isinstance(x, str | int | float) for x in self.labels)
            if not plain or not 1 < len(self.labels) == len({*map(label_key, self.labels)} - {""}):
                raise MorphError("The task option `labels` must be a list of at least two different labels.")

    # Reading

    def find_targets(self, columns: list[Column], source: str, has_text: bool) -> list[str]:
        return find_label_columns(columns, source, has_text)

    def learn(self, targets: list[Row], source: str) -> None:
        cells = [cell for target in targets for cell in target.values()]
        if self.inherited.get("multi_label") and self.multi_label is None:
            self.multi_label, self.separator = True, self.separator or self.inherited["separator"]
        guesses = self.labels is None and self.multi_label is None
        if self.separator is None and self.multi_label is not False:
            self.separator = find_separator(cells, self.labels)
        if self.multi_label is None:
            lists = [items for cell in cells if (items := as_list(cell)) is not None]
            self.multi_label = bool(self.separator) or len(self.targets) > 1 or any(len(x) != 1 for x in lists)
        if self.labels is None:
            self.labels = self._labels_of(targets, source)
        between = f", with {self.separator!r} between them" if self.separator else ""
        several = f", any number of them a row{between}" if self.multi_label else ""
        logger.info(f"classification: {len(self.labels):,} labels{several}.")
        compound = next((x for x in self.labels if isinstance(x, str) and {*x} & {*SEPARATORS}), None)
        if compound and guesses and not self.multi_label:
            logger.info(f"classification: {quote(compound)} is one label. The task option `separator` would split it.")

    def _labels_of(self, targets: list[Row], source: str) -> list[Json]:
        """Each label in its commonest spelling."""
        spellings: dict[str, Counter[Json]] = defaultdict(Counter)
        for target in targets:
            try:
                for label in labels_in(target, self.separator):
                    spellings[label_key(label)][label] += 1
            except BrokenRow:  # `answer` reports it, with its place
                continue
        where = f"{', '.join(map(quote, self.targets))} in {source}"
        if len(spellings) > min(MAX_LABELS, max(0.8 * len(targets), 20)):
            raise MorphError(
                f"{where} has {len(spellings):,} different values in {len(targets):,} rows, so it holds no labels. "
                "Name the column that does, as in --columns '{label: NAME}'."
            )
        earlier = {label_key(label): label for label in self.inherited.get("labels", ())}
        if absent := [label for key, label in earlier.items() if key not in spellings]:
            logger.warning(
                f"classification: {len(absent):,} of the starting model's labels have no row here, such as "
                f"{quote(absent[0])}. It can still give them, but may unlearn them. `labels` sets the list anew."
            )
        if len(spellings | earlier) < 2:
            hint = " For JSON objects, use --task extraction." * any(isinstance(c, dict) for c in targets[0].values())
            raise MorphError(f"A classifier needs at least two labels, and {where} has {len(spellings)}.{hint}")
        if merged := [" = ".join(map(quote, found)) for found in spellings.values() if len(found) > 1]:
            logger.warning(f"classification: {len(merged)} labels have several spellings: {'; '.join(merged[:5])}.")
        if rare := [next(iter(found)) for found in spellings.values() if found.total() == 1]:
            shown = ", ".join(map(quote, rare[:5]))
            logger.warning(f"classification: {len(rare):,} labels have one row each, and may be typos: {shown}.")
        labels = {key: found.most_common(1)[0][0] for key, found in spellings.items()} | earlier
        return [labels[key] for key in sorted(labels)]

    def answer(self, target: Row) -> tuple[str, str]:
        found = labels_in(target, self.separator)
        if not found and not self.multi_label:
            raise SkipRecord("have no label")
        if len(found) > 1 and not self.multi_label:
            raise BrokenRow(f"the row has several labels, {quote(found)}, and the model gives one")
        labels = sorted({self._known.get(label_key(label), cell_text(label)) for label in found}, key=label_key)
        return self.joined([words_of(label) for label in labels]), self.joined(labels)

    def report(self, rows: list[Row], source: str) -> None:
        used = Counter(label for row in rows for label in self.parse(row["reference"]))
        if others := {label: count for label, count in used.items() if label_key(label) not in self._known}:
            found = f"{source} has labels that the model cannot give: {', '.join(map(quote, list(others)[:5]))}"
            if self.reads_training_rows:
                raise MorphError(f"{found}. Add them to `labels`, or correct the rows.")
            logger.warning(f"{found}. Their {sum(others.values()):,} rows count as wrong.")

    def held_out(self, available: int) -> int:
        """Half the usual share where labels have few rows, since each row then counts in training."""
        usual = super().held_out(available)
        return min(usual, max(available // 20, 30)) if available < _FEW_ROWS * len(self.labels or ()) else usual

    def choose_held_out(self, problems: list[Row], size: int) -> list[Row]:
        """In proportion to each label, and never a label's last row."""
        by_label = defaultdict(list)
        for row in problems:
            by_label["" if self.multi_label else row["reference"]].append(row)
        ranked = [((i + 0.5) / len(rows), row) for rows in by_label.values() for i, row in enumerate(rows[:-1])]
        return [row for _, row in sorted(ranked, key=lambda pair: pair[0])[:size]]

    def remembered(self) -> JsonDict:
        return {"labels": self.labels, "multi_label": self.multi_label, "separator": self.separator}

    # Answers

    @cached_property
    def names(self) -> list[str]:
        return [cell_text(label) for label in self.labels or ()]

    @cached_property
    def _known(self) -> dict[str, str]:
        return {label_key(name): name for name in self.names}

    @cached_property
    def joiner(self) -> str:
        """What the model writes between two labels."""
        return next((text for text in (", ", "; ", " | ") if not any(text.strip() in x for x in self.names)), "\n")

    @cached_property
    def no_label(self) -> str:
        """What the model writes for a text with no label."""
        return next(text for text in ("none", "no label", "(no label at all)") if text not in self._known)

    def joined(self, labels: Sequence[str]) -> str:
        return self.joiner.join(labels) or self.no_label

    def parse(self, answer: str) -> Labels:
        """The labels in an answer. One that is not known stays as it is."""
        parts = answer.split(self.joiner.strip(" ")) if self.multi_label else [answer]
        found = frozenset(
            self._known.get(key := label_key(part), part.strip() if self.labels else key) for part in parts
        )
        return found - {self.no_label, ""} if self.multi_label else found

    def prediction(self, completion: str) -> Json:
        """A label in the type that the data had. Several are a list, or one string if the data had a separator."""
        chosen = self.parse(completion)
        found = [label for label, name in zip(self.labels or (), self.names, strict=True) if name in chosen]
        if self.separator:
            return self.separator.join(map(cell_text, found))
        return found if self.multi_label else found[0]

    # Grading

    def from_record(self, record: Row) -> Row:
        names = ("reference", "gold", "label", "labels", "category", "answer")
        cell = self.require(next((name for name in names if name in record), "label"), record)
        return {"reference": self.joined([cell_text(label) for label in labels_in({"label": cell}, self.separator)])}

    def _pairs(self, completions: Sequence[Completion], columns: JsonDict) -> list[tuple[Labels, Labels]]:
        """Each row's predicted and gold labels."""
        texts, references = list(map(text_of, completions)), self.require("reference", columns)
        parsed = {text: self.parse(text) for text in {*texts, *references}}
        return [(parsed[given], parsed[gold]) for given, gold in zip(texts, references, strict=True)]

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        return [float(given == gold) for given, gold in self._pairs(completions, columns)]

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        return {"accuracy": self.reward(completions, **columns)}

    def vote(self, completions: Sequence[Completion]) -> list[str | None]:
        return [self.joined(sorted(self.parse(text_of(completion)))) for completion in completions]

    def whole_set_metrics(self, completions: Sequence[Completion], **columns: Any) -> dict[str, float]:
        pairs = self._pairs(completions, columns)
        counts = _by_label(Counter(pairs))
        found = {"macro_f1": scores.macro_f1(counts)}
        if self.multi_label:
            found["micro_f1"] = scores.micro_f1(counts)
        if "confidence" in columns:
            found["calibration_error"] = scores.calibration_error(columns["confidence"], [a == b for a, b in pairs])
        return found

    def result_tables(self, completions: Sequence[Completion], **columns: Any) -> Tables:
        pairs = Counter(self._pairs(completions, columns))
        wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]][:_CONFUSIONS]
        tables = {
            "classes": scores.score_table("label", _by_label(pairs)),
            "confusions": [
                {"label": self.joined(sorted(gold)), "predicted": self.joined(sorted(given)), "rows": count}
                for (given, gold), count in wrong
            ],
        }
        if "confidence" in columns:
            tables["coverage"] = scores.coverage_table(columns["confidence"], self.reward(completions, **columns))
        return tables

    def baseline_answers(self, rows: Sequence[Row]) -> dict[str, list[str]]:
        found = super().baseline_answers([{"reference": row["reference"]} for row in rows])
        train = [(row["prompt"][-1]["content"], self.parse(row["reference"])) for row in self.training_rows()]
        texts = [row["prompt"][-1]["content"] for row in rows]
        if train and (labels := tfidf_predictions(train, texts, self.multi_label)):
            found["tfidf"] = [self.joined(sorted(own)) for own in labels]
        return found


def _by_label(pairs: Counter[tuple[Labels, Labels]]) -> dict[str, scores.Counts]:
    return scores.summed(
        (label, n * (label in given and label in gold), n * (label in given), n * (label in gold))
        for (given, gold), n in pairs.items()
        for label in given | gold
    )


def words_of(label: str) -> str:
    """What the model writes for a label. Words with spaces take fewer tokens, and ones whose meaning it knows."""
    return " ".join(label.replace("_", " ").split()) or label
