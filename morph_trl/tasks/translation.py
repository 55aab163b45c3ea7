"""Translation from several languages into one. A prompt is `<vi>source<en>`, and the reward is chrF."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

from morph_trl.data.names import fold
from morph_trl.data.tags import LANGUAGE, SPECIAL, label_tokens, split_prompt, tag
from morph_trl.rewards.completions import Completion, zip_answers
from morph_trl.rewards.overlap import METRICS, chrf_reward, reference_text, scorer
from morph_trl.tasks.base import Metrics, Task, check_count, check_sizes, check_split, turn
from morph_trl.tasks.parallel import SentencePair, read_pairs, sentence_key
from morph_trl.utils.digests import digest
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Row

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedTokenizerBase

HUB_DATA = "belumind/en-vi-ja-curated-500k-triplets"
LANGUAGES = ("vi", "ja", "en")
TEST_SIZE = 500
_CONTROL = ("bos", "eos", "pad")

DataSources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class Translation(Task):
    """`train_size` and `test_size` count pairs per source language. No test sentence occurs in a training pair."""

    name = "translation"
    template = "translation"
    vocab_size = 16_000

    def __init__(
        self,
        *,
        data: DataSources = None,
        test_data: DataSources = None,
        sources: str | Sequence[str] | None = None,
        target: str = "en",
        columns: Mapping[str, str] | None = None,
        config: str | None = None,
        encoding: str | None = None,
        train_size: int | None = None,
        test_size: int | None = None,
        max_source_tokens: int = 128,
        seed: int = 0,
    ) -> None:
        super().__init__(seed=seed)
        check_sizes(seed, train_size, test_size)
        check_count("max_source_tokens", max_source_tokens)
        self.data, self.test_data = _parse_data("data", data) or [HUB_DATA], _parse_data("test_data", test_data)
        self.sources, self.target = _parse_sources(sources, target), target
        self.columns = _parse_columns(columns, [*self.sources, target])
        self.special_tokens = [tag(language) for language in self.columns]
        self.config, self.encoding, self.train_size, self.test_size = config, encoding, train_size, test_size
        self.max_source_tokens = max_source_tokens
        scorer("bleu", target)  # fails now if the language's tokenizer is not installed
        self._splits: dict[str, list[SentencePair]] = {}
        self._pools: dict[str, list[SentencePair]] = {}

    def rows(self, split: str) -> "Dataset":
        from datasets import Dataset

        pairs = self._split(split)
        prompts = (f"{tag(pair.language)}{_nfc(pair.source)}{tag(self.target)}" for pair in pairs)
        return Dataset.from_dict(
            {
                "prompt": [turn("user", prompt) for prompt in prompts],
                "completion": [turn("assistant", _nfc(pair.target)) for pair in pairs],
                "reference": [pair.target for pair in pairs],
                "language": [pair.language for pair in pairs],
            }
        )

    def texts(self, split: str = "train") -> dict[str, list[str]]:
        """The distinct sentences of each language. A target may occur in one pair per source language."""
        pairs = self._split(split)
        found = {language: [pair.source for pair in group] for language, group in self._by_language(pairs).items()}
        found[self.target] = [pair.target for pair in pairs]
        return {language: list(dict.fromkeys(map(_nfc, texts))) for language, texts in found.items()}

    def documents(self, split: str) -> list[str]:
        return [_nfc(f"{pair.source}\n{pair.target}") for pair in self._split(split)]

    def token_labels(self, tokenizer: "PreTrainedTokenizerBase", input_ids: Sequence[int]) -> list[str]:
        return label_tokens(tokenizer, input_ids, list(self.columns))

    # Grading

    def baseline_answers(self, rows: Sequence[Row]) -> dict[str, list[str]]:
        """`copy` leaves the source as it is, which earns credit for names and numbers."""
        return {"copy": [parts[1] if (parts := split_prompt(row["prompt"])) else "" for row in rows]}

    def from_record(self, record: Row) -> Row:
        return {"reference": reference_text(self.require("reference", record)), "language": record.get("language")}

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        return chrf_reward(completions, self._references(columns))

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        """Sentence-level scores. Evaluation reports corpus-level scores, which are not the means of these."""
        rows = list(zip_answers(completions, reference=self._references(columns)))
        scorers = {name: scorer(name, self.target, sentence=True) for name in METRICS}
        return {
            name: [
                min(metric.sentence_score(text, [gold]).score, 100.0) if gold.strip() else None for text, gold in rows
            ]
            for name, metric in scorers.items()
        }

    def correct(self, completions: Sequence[Completion], **columns: Any) -> list[bool | None]:
        """Exact match with the reference, ignoring case and whitespace."""
        rows = zip_answers(completions, reference=self._references(columns))
        return [sentence_key(text) == sentence_key(gold) if gold.strip() else None for text, gold in rows]

    def _references(self, columns: Row) -> Sequence[str]:
        cells = self.require("reference", columns)
        return cells if isinstance(cells, str) else [reference_text(value) for value in cells]

    # Splitting

    def _split(self, split: str) -> list[SentencePair]:
        check_split(split)
        if split not in self._splits:
            self._splits[split] = self._train() if split == "train" else self._test()
        return self._splits[split]

    def _test(self) -> list[SentencePair]:
        """Interleave the languages, so that a `limit` on the rows keeps all of them."""
        groups = self._sample(self._pool("test"), self.test_size or TEST_SIZE, "test")
        return [pair for pair in chain.from_iterable(zip_longest(*groups)) if pair]

    def _train(self) -> list[SentencePair]:
        # Check against all test pairs, sampled or not: a later evaluation may use another `test_size` or `seed`.
        test, pairs = set(self._pool("test")), self._pool("train")
        held = {sentence_key(text) for pair in test for text in (pair.source, pair.target)}
        kept = [p for p in pairs if sentence_key(p.source) not in held and sentence_key(p.target) not in held]
        if not kept:
            raise MorphError(
                "Every training pair shares a sentence with a test pair. Give other `test_data`, or more `data`."
            )
        if len(kept) < len(pairs):
            logger.info(f"translation: left out {len(pairs) - len(kept):,} training pairs that hold a test sentence.")
        # One pair per language comes first, because the trainer collects language tags from the first rows. The rest
        # are shuffled, because packing joins neighbouring rows and files often hold one language each.
        groups = self._sample(kept, self.train_size, "train")
        return [group[0] for group in groups] + sorted(
            (p for group in groups for p in group[1:]), key=self._shuffle_key
        )

    def _pool(self, split: str) -> list[SentencePair]:
        """All the pairs that `split` is drawn from."""
        if split not in self._pools:
            from morph_trl.data.sources import has_split

            if tests := self.test_data or [name for name in self.data if has_split(name, "test")]:
                self._pools[split] = self._read(tests if split == "test" else self.data, split)
            else:
                self._pools = self._hold_out(self._read(self.data, "train"))
        return self._pools[split]

    def _read(self, names: list[str], split: str) -> list[SentencePair]:
        from morph_trl.data.sources import DataSource

        reserved = [*self.special_tokens, *map(tag, _CONTROL)]
        origins = [DataSource(name, self.config, split, self.columns, self.encoding) for name in names]
        return [pair for origin in origins for pair in read_pairs(origin, self.columns, self.target, reserved)]

    def _hold_out(self, pairs: list[SentencePair]) -> dict[str, list[SentencePair]]:
        test: list[SentencePair] = []
        for language, group in self._by_language(pairs).items():
            distinct = set(group)
            size = self.test_size or max(1, min(TEST_SIZE, len(distinct) // 10))
            if size >= len(distinct):
                raise MorphError(
                    f"`data` has {len(distinct):,} distinct {language} pairs: too few to hold out {size:,} and train "
                    "on the rest. Lower `test_size`, or name a held-out source as `test_data`."
                )
            test += sorted(distinct, key=self._shuffle_key)[:size]
        logger.info(f"translation: held out {len(test):,} of the {len(pairs):,} pairs of `data` for testing.")
        held = set(test)
        return {"train": [pair for pair in pairs if pair not in held], "test": test}

    def _sample(self, pairs: list[SentencePair], size: int | None, split: str) -> list[list[SentencePair]]:
        groups = self._by_language(pairs)
        chosen = {language: sorted(group, key=self._shuffle_key)[:size] for language, group in groups.items()}
        counts = {
            language: f"{len(kept):,}" + (f" of {total:,}" if len(kept) < (total := len(groups[language])) else "")
            for language, kept in chosen.items()
        }
        shown = ", ".join(f"{language} {counts.get(language, 'none')}" for language in self.sources)
        logger.info(f"translation: {split} pairs into {self.target}: {shown}.")
        return list(chosen.values())

    def _by_language(self, pairs: list[SentencePair]) -> dict[str, list[SentencePair]]:
        groups = {language: [pair for pair in pairs if pair.language == language] for language in self.sources}
        return {language: group for language, group in groups.items() if group}

    def _shuffle_key(self, pair: SentencePair) -> tuple[str, SentencePair]:
        # A hash of the target, so that file order does not matter and the pairs of one record stay in one split.
        return digest(f"{self.seed} {pair.target}"), pair


def _nfc(text: str) -> str:
    """Compose accents, because most pretrained tokenizers split decomposed ones differently."""
    return unicodedata.normalize("NFC", text)


def _parse_data(option: str, value: object) -> list[str]:
    names: list = [] if value is None else list(value) if isinstance(value, list | tuple) and value else [value]
    if not all(name and isinstance(name, str | os.PathLike) for name in names):
        raise MorphError(f"The task option `{option}` must name files, folders or Hub datasets, not {value!r}.")
    names = [os.fspath(name) for name in names]
    if len(set(map(os.path.realpath, names))) < len(names):
        raise MorphError(f"The task option `{option}` names a source twice. Give each once.")
    return names


def _parse_sources(sources: object, target: str) -> list[str]:
    if sources is None:
        sources = [language for language in LANGUAGES if language != target]
    listed = sources.replace(",", " ").split() if isinstance(sources, str) else sources
    if not isinstance(listed, list | tuple) or not listed:
        raise MorphError(f"The task option `sources` must list languages, as in [vi, ja], not {sources!r}.")
    for language in (*listed, target):
        if not (isinstance(language, str) and re.fullmatch(LANGUAGE, language)) or language in (*_CONTROL, SPECIAL):
            raise MorphError(
                f"{language!r} cannot name a language. Use a code such as vi or pt-BR; in YAML, quote 'no'."
            )
    if len({fold(language) for language in (*listed, target)}) <= len(listed):
        raise MorphError(f"`sources` ({', '.join(listed)}) and `target` ({target}) must all be different languages.")
    return list(listed)


def _parse_columns(columns: object, languages: list[str]) -> dict[str, str]:
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping) or not all(k in languages and isinstance(v, str) for k, v in columns.items()):
        raise MorphError(
            f"The task option `columns` maps languages ({', '.join(languages)}) to your columns, as in "
            f"{{{languages[0]}: source_text}}, not {columns!r}."
        )
    found = {language: columns.get(language, language) for language in languages}
    if len(set(map(fold, found.values()))) < len(found):
        raise MorphError(f"The task option `columns` gives two languages the same column: {found}.")
    return found
