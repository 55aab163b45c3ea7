"""Write about a topic within stated rules on length, format and words. It has a grader, and no gold answers.

Write about the harbor. Use 10 to 20 words. End with an exclamation mark. Include the word "quiet".
"""

from collections.abc import Callable, Sequence
from itertools import product
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Any

from morph_trl.rewards.completions import Completion, zip_answers
from morph_trl.rewards.keywords import FREE_MENTIONS, mentions, repeated_trigram_rate, words_of
from morph_trl.tasks.base import Metrics, Task, check_count, check_sizes, check_split, turn
from morph_trl.utils.errors import unknown

if TYPE_CHECKING:
    from datasets import Dataset

PROMPT = 'Write about the {topic}. Use {min_words} to {max_words} words. {rule} Include the word "{keyword}".'
LENGTHS = ((5, 12), (10, 20), (16, 30))
FORMATS: dict[str, tuple[str, Callable[[str], bool]]] = {
    "lowercase": ("Write in lowercase only.", str.islower),
    "exclamation": ("End with an exclamation mark.", lambda text: text.endswith("!")),
    "question": ("Make it a question.", lambda text: text.endswith("?")),
    "quoted": ("Put it all in double quotes.", lambda text: text.count('"') == 2 and text[0] == text[-1] == '"'),
    "no_commas": ("Use no commas.", lambda text: "," not in text),
}
_TOPICS = """
airport bakery beach bicycle bridge camera candle castle cellar circus city clock cloud desert doctor dragon engine
farm festival forest fountain garden glacier guitar harbor horse hospital hotel island jungle kitchen ladder lake
lantern library lighthouse market meadow mirror moon mountain museum ocean office orchard owl painter palace park piano
pilot pond rabbit railway rain river robot rocket sailor school ship snow stadium storm street sun teacher temple
theater tiger tower train tunnel valley village volcano whale wind window winter
"""
_KEYWORDS = """
ancient beautiful blue brave bright broken busy calm cheerful clean clever cold colorful crowded dangerous dark deep
distant dusty empty enormous famous fast fragile fresh friendly gentle golden graceful green happy heavy hidden huge
important lively lonely loud lovely lucky magical mighty modern mysterious narrow noisy ordinary peaceful perfect
powerful precious proud quiet rare safe shiny silent simple slow small smooth soft special steady strange strong sunny
sweet tall tiny useful vast warm wet white wide wild wise wonderful young
"""
_TEST_EVERY = 4  # topics and keywords alike, so the test prompts have neither from training
_COLUMNS = ("topic", "keyword", "min_words", "max_words", "format")


class Constraints(Task):
    """The headline, `all_met`, needs a finished text that keeps every rule and names the topic."""

    name = "constraints"
    max_new_tokens = 48

    def __init__(self, *, train_size: int = 4000, test_size: int = 1000, seed: int = 0) -> None:
        super().__init__(seed=seed)
        check_sizes(seed, train_size, test_size)
        self.train_size, self.test_size = train_size, test_size

    def rows(self, split: str) -> "Dataset":
        from datasets import Dataset

        check_split(split)
        topics, keywords = (
            [word for index, word in enumerate(words.split()) if (index % _TEST_EVERY == 0) == (split == "test")]
            for words in (_TOPICS, _KEYWORDS)
        )
        choices, size = list(product(topics, keywords, LENGTHS, FORMATS)), getattr(self, f"{split}_size")
        check_count(f"{split}_size", size, high=len(choices))
        Random(f"{self.seed} {split}").shuffle(choices)
        rows = [dict(zip(_COLUMNS, (*words, *span, rule), strict=True)) for *words, span, rule in choices[:size]]
        prompts = (PROMPT.format(**row, rule=FORMATS[str(row["format"])][0]) for row in rows)
        return Dataset.from_list([{"prompt": turn("user", p), **row} for p, row in zip(prompts, rows, strict=True)])

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        """The mean of `all_met` and the share of the three kinds of rule that are kept, less the repetition."""
        metrics = self._grades(completions, columns)
        return [
            (row["all_met"] + fmean([row["length"], row["format"], row["words"]])) / 2 - row["repeated_trigrams"]
            for row in metrics
        ]

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        grades = self._grades(completions, columns)
        return {name: [row[name] for row in grades] for name in (grades[0] if grades else ())}

    def _grades(self, completions: Sequence[Completion], columns: dict[str, list]) -> list[dict[str, float]]:
        needed = {name: self.require(name, columns) for name in _COLUMNS}
        return [_grade(*row) for row in zip_answers(completions, **needed, finished=columns.get("finished"))]


def _grade(
    text: str, topic: str, keyword: str, low: int, high: int, rule: str, finished: bool | None
) -> dict[str, float]:
    if rule not in FORMATS:
        raise unknown("format", rule, FORMATS)
    counts, text = mentions(text, [topic, keyword]), text.strip()
    kept = {
        "length": int(low) <= len(words_of(text, apostrophes=True)) <= int(high) and finished is not False,
        "format": bool(text) and FORMATS[rule][1](text),
        "words": all(1 <= count <= FREE_MENTIONS for count in counts),
    }
    return {name: float(value) for name, value in {"all_met": all(kept.values()), **kept}.items()} | {
        "mentions": fmean(counts),
        "repeated_trigrams": repeated_trigram_rate(text),
    }
