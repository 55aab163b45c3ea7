"""The model and rows of a benchmark. With no network or no data folder: random weights and generated rows."""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils import cached_file

from benchmarks.workloads import RANDOM
from morph_trl.data.templates import apply_template
from morph_trl.models.scratch import train_tokenizer

MODEL, DATA, GENERATED = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("../shared/data"), "generated"
_KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
SIZES = {  # the model type, then `_KEYS`; all have tied embeddings
    "smollm2-135m": ("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "llama3.2-1b": ("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936),
}
ROWS = 192  # of each generated file
_WORDS = (
    "the a each every of in on for with from and then so has buys sells makes needs gives takes keeps costs is are "
    "farmer baker class shop train week day hour box bag apples books tickets miles dollars more less half twice total"
)
# By file, the range of each column's length in words.
_MATH = {"question": (25, 75), "answer": (50, 190)}
_LENGTHS = {
    "gsm8k/train.jsonl": _MATH,
    "gsm8k/test.jsonl": _MATH,
    "gsm8k/pairs.jsonl": {"prompt": (25, 75), "chosen": (50, 190), "rejected": (50, 190)},
    "instruct/xquad_en_reading.jsonl": {"context": (100, 240), "question": (8, 16), "answer": (1, 6)},
}


@dataclass(frozen=True)
class Inputs:
    model: str  # for `workloads.load`
    data: Path
    model_label: str
    data_label: str


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    sizes = ", ".join(RANDOM + name for name in SIZES)
    parser.add_argument("--model", help=f"a model with a chat template, or {sizes} (default: {MODEL}, else random)")
    parser.add_argument(
        "--data", help=f"a folder, see docs/performance.md, or {GENERATED} (default: {DATA}, else that)"
    )


@contextmanager
def prepared_inputs(model: str | None, data: str | None, files: Sequence[str], rows: int = ROWS) -> Iterator[Inputs]:
    """Only a default falls back. `files` are those that the benchmark reads from the data folder."""
    folder = Path(data or DATA).expanduser()
    missing = sorted({str(folder / file) for file in files if not (folder / file).is_file()})
    if data not in (None, GENERATED) and missing:
        raise SystemExit(f"Missing data: {', '.join(missing)}. `--data {GENERATED}` needs none.")
    model_label = model = model or (MODEL if _can_download(MODEL) else f"{RANDOM}smollm2-135m")
    with tempfile.TemporaryDirectory(prefix="morph-trl-bench-") as scratch:
        data_label = f"GSM8K and XQuAD in {folder}"
        if data == GENERATED or missing:
            folder, data_label = Path(scratch, "data"), "generated rows"
            write_rows(folder, rows)
        if model.startswith(RANDOM):
            size = model.removeprefix(RANDOM)
            write_config(size, Path(scratch, "model"), [folder / file for file in files])
            model, model_label = f"{RANDOM}{Path(scratch, 'model')}", f"random weights of the size of {size}"
        yield Inputs(model, folder.resolve(), model_label, data_label)


def write_rows(folder: Path, count: int = ROWS) -> None:
    """Seeded nonsense, in the columns and of about the lengths of the real files."""
    rng, words = random.Random(0), _WORDS.split()
    for name, lengths in _LENGTHS.items():
        rows = [
            {column: " ".join(rng.choices(words, k=rng.randint(*span))) for column, span in lengths.items()}
            for _ in range(count)
        ]
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_config(size: str, folder: Path, texts: Sequence[Path]) -> None:
    """A config of `size`, and a ChatML tokenizer trained on `texts`. The embedding keeps its real number of rows."""
    if size not in SIZES:
        raise SystemExit(f"Unknown size {size!r}. Known: {', '.join(RANDOM + name for name in SIZES)}.")
    model_type, *values = SIZES[size]
    settings: dict[str, Any] = dict(zip(_KEYS.split(), values, strict=True))
    lines = {file.name: file.read_text(encoding="utf-8").splitlines() for file in texts}
    tokenizer = train_tokenizer(lines, min(8192, settings["vocab_size"] - 2))  # the template adds two tokens
    apply_template(tokenizer, "chatml", conversational=True)
    tokenizer.save_pretrained(folder)
    settings |= {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(model_type, tie_word_embeddings=True, max_position_embeddings=8192, **settings)
    config.save_pretrained(folder)


def _can_download(model: str) -> bool:
    try:
        return all(cached_file(model, name) for name in ("config.json", "tokenizer.json", "model.safetensors"))
    except OSError:
        return False
