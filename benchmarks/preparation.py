"""The time to template and tokenize short SFT rows, against stock TRL. Needs only a tokenizer.

python -m benchmarks.preparation --rows 200000
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import datasets
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from benchmarks.inputs import MODEL
from morph_trl.data.prepare import Settings, prepare
from morph_trl.data.workers import MAX_WORKERS
from morph_trl.utils.types import JsonDict, Row

STOCK_ROWS = 20_000  # stock TRL is timed on at most this many
_LABELS, _VOCABULARY = 77, 5000


def generate_rows(count: int) -> Iterator[Row]:
    """Seeded, distinct requests of 5 to 20 words with Zipf's frequencies, each answered by one of 77 labels."""
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bcdfghlmnprstw" for vowel in "aeiou"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(_VOCABULARY)]
    cumulative = list(accumulate(1 / rank for rank in range(1, _VOCABULARY + 1)))
    labels = ["_".join(rng.sample(words, 2)) for _ in range(_LABELS)]
    for number in range(count):
        request = " ".join(rng.choices(words, cum_weights=cumulative, k=rng.randint(5, 20)))
        yield {
            "prompt": [{"role": "user", "content": f"{request}? (ticket {number})"}],
            "completion": [{"role": "assistant", "content": rng.choice(labels)}],
        }


def measure(rows: int, model: str) -> JsonDict:
    """Prepare `rows` rows with the tokenizer of `model`, which needs a chat template. Every run has a cold cache.

    Returns:
        `rows`, `tokens`, and our `seconds` with default settings. Stock TRL prepares the first `stock_rows` of them in
        `stock_seconds`, at `stock_num_proc`, the faster of one process and one per core. `speedup` compares the rates.
    """
    with _cold_rows(rows) as (dataset, _):
        tokenizer = AutoTokenizer.from_pretrained(model)
        start = time.perf_counter()
        _, summary = prepare(dataset, tokenizer, "sft", Settings("auto"))
        seconds = time.perf_counter() - start
    stock_rows, cores = min(rows, STOCK_ROWS), min(os.cpu_count() or 1, MAX_WORKERS)
    stock = {count: _stock_seconds(stock_rows, model, count) for count in ([None, cores] if cores > 1 else [None])}
    best = min(stock, key=stock.__getitem__)
    return {
        "rows": summary.kept,
        "tokens": summary.tokens,
        "seconds": seconds,
        "stock_rows": stock_rows,
        "stock_seconds": stock[best],
        "stock_num_proc": best,
        "speedup": (stock[best] / stock_rows) / (seconds / rows),
    }


@contextmanager
def _cold_rows(count: int) -> Iterator[tuple[Dataset, str]]:
    """Memory-mapped rows, and the empty folder that takes every cache."""
    with (
        tempfile.TemporaryDirectory(prefix="morph-trl-bench-", ignore_cleanup_errors=True) as folder,
        patch.object(datasets.config, "HF_DATASETS_CACHE", Path(folder)),
        patch.object(os, "environ", os.environ),  # `map` with `num_proc` leaves a copy in its place
    ):
        yield Dataset.from_generator(generate_rows, gen_kwargs={"count": count}, cache_dir=folder), folder


class _TimedTrainer(SFTTrainer):
    seconds = 0.0

    def _prepare_dataset(self, *args: object, **kwargs: object) -> Dataset:
        start = time.perf_counter()
        prepared = super()._prepare_dataset(*args, **kwargs)
        self.seconds = time.perf_counter() - start
        return prepared


def _stock_seconds(rows: int, model: str, num_proc: int | None) -> float:
    """The time in `SFTTrainer._prepare_dataset`. The trainer's model is a placeholder that never runs."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    placeholder = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    with _cold_rows(rows) as (dataset, folder):
        args = SFTConfig(folder, dataset_num_proc=num_proc, use_cpu=True, bf16=False, report_to="none")
        return _TimedTrainer(placeholder, args, train_dataset=dataset, processing_class=tokenizer).seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help=f"stock TRL gets at most {STOCK_ROWS:,} of them")
    parser.add_argument("--model", default=MODEL, help=f"a tokenizer with a chat template (default: {MODEL})")
    args = parser.parse_args(argv)
    if args.rows < 1:
        parser.error("--rows must be positive")
    print(json.dumps(measure(args.rows, args.model), indent=2))


if __name__ == "__main__":
    main()
