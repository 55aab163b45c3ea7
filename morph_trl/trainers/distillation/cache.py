"""The teacher's top logits on fixed rows, in the cache of `datasets`.

Each file holds `_ROWS` rows, and is named by them and by the teacher. So an interrupted pass continues, and another
student, learning rate or number of epochs needs no teacher at all.
"""

import gc
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import release_memory
from datasets import Dataset
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from tqdm.auto import tqdm
from trl.trainer.utils import pad

from morph_trl.data.file_cache import cache_file, write_cache_file
from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.allocator import return_freed_memory
from morph_trl.fastpath.fast_path import FastPath
from morph_trl.fastpath.scoring import INFERENCE_BUDGET
from morph_trl.feature import Rows
from morph_trl.models.common import inference
from morph_trl.models.hardware import oom_advice
from morph_trl.trainers.distillation.divergence import scored_logits, tempered_log_probs, with_rest
from morph_trl.trainers.distillation.teacher import Teacher, check_length, teacher_fast_path
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Model

VERSION = 1
ROW = "teacher_row"  # the column that holds a row's place in the cache
_ROWS = 256
_ADVICE = ["load the teacher in 4 bits, with `teacher_model_init_kwargs: {load_in_4bit: true}`", "lower `max_length`"]


class TopLogits:
    """`vocabulary` is the student's number of tokens. The teacher's head may have more rows, as padding."""

    def __init__(self, teacher: Teacher, vocabulary: int) -> None:
        self._args, self._vocabulary, self._files = teacher.args, vocabulary, list[Path]()
        self._top = min(self._args.teacher_top_logits, vocabulary)
        self._key = repr((VERSION, teacher.fingerprint(), self._top, self._args.temperature, vocabulary)).encode()

    def add(self, rows: Rows, teacher: Teacher) -> Dataset:
        """Cache what is missing of tokenized `rows`, and return them with the column `ROW`."""
        if not isinstance(rows, Dataset):
            raise MorphError("`teacher_top_logits` scores all rows before training, so they cannot be a stream.")
        files = [cache_file(".safetensors", self._key, repr(part).encode(), folder="logits") for part in _parts(rows)]
        with PartialState().local_main_process_first():
            if not all(map(Path.is_file, files)):
                with oom_advice(_ADVICE):
                    self._fill(rows, files, teacher)
                gc.collect()  # the fast path and its model refer to each other
                release_memory()
                return_freed_memory()
        start = len(self._files) * _ROWS
        self._files += files
        return rows.add_column(ROW, list(range(start, start + len(rows))))

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        """The ids [labelled tokens, top], and their log-probabilities with the rest's [labelled tokens, top + 1]."""
        with safe_open(self._files[row // _ROWS], "pt") as stored:
            start, end = stored.get_slice("offsets")[row % _ROWS : row % _ROWS + 2].tolist()
            return stored.get_slice("ids")[start:end].long(), stored.get_slice("log_probs")[start:end]

    def _fill(self, rows: Dataset, files: list[Path], teacher: Teacher) -> None:
        missing = sum(not file.is_file() for file in files)
        size = sum(sum(_counts(part)) for part in _parts(rows)) * (8 * self._top + 4)
        done = f", of which {1 - missing / len(files):.0%} are there" * (missing < len(files))
        logger.info(f"Caching the teacher's top {self._top} logits: {size / 1e6:,.1f} MB in {files[0].parent}{done}.")
        model = teacher.load()
        fast_path = teacher_fast_path(model) if self._args.fast_path else None
        lower = teacher.dtype != torch.float32
        with inference(model), torch.autocast(model.device.type, teacher.dtype if lower else None, enabled=lower):
            parts = tqdm(_parts(rows), "Teacher", len(files), disable=self._args.disable_tqdm, leave=False)
            for file, part in zip(files, parts, strict=True):
                if not file.is_file():
                    write_cache_file(file, save(self._score(model, fast_path, part)))

    def _score(self, model: Model, fast_path: FastPath | None, part: JsonDict) -> dict[str, Tensor]:
        check_length(model, longest := max(map(len, part["input_ids"])), "max_length")
        size = max(2 * INFERENCE_BUDGET // longest, 1) if fast_path else 1  # the plain path holds a row's full logits
        ids, log_probs = [], []
        for start in range(0, len(part["input_ids"]), size):
            batch = padded(part["input_ids"][start : start + size], part["labels"][start : start + size], model.device)
            for logits in scored_logits(model, fast_path, *batch):
                whole = tempered_log_probs(logits(), self._args.temperature)
                top = whole[:, : self._vocabulary].topk(self._top).indices
                ids.append(top.int().cpu())
                log_probs.append(with_rest(whole, top).cpu())
        if not all(values.isfinite().all() for values in log_probs):
            raise MorphError("The teacher's logits are not finite. Try `teacher_model_init_kwargs: {dtype: float32}`.")
        offsets = torch.tensor([0, *accumulate(_counts(part))])
        return {"ids": torch.cat(ids), "log_probs": torch.cat(log_probs), "offsets": offsets}


def padded(input_ids: list[list[int]], labels: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The ids, the labels and the attention mask, padded on the right."""
    columns = ((input_ids, 0), (labels, IGNORE), ([[1] * len(ids) for ids in input_ids], 0))
    ids, targets, mask = (pad(list(map(torch.tensor, rows)), filler).to(device) for rows, filler in columns)
    return ids, targets, mask


def _parts(rows: Dataset) -> Iterator[JsonDict]:
    return rows.select_columns(["input_ids", "labels"]).iter(_ROWS)


def _counts(part: JsonDict) -> list[int]:
    """Each row's labelled tokens. Nothing predicts its first."""
    return [len(labels) - 1 - labels[1:].count(IGNORE) for labels in part["labels"]]
