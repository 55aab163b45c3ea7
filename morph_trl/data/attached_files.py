"""Opening what rows attach before any work starts, so that a bad file is reported with its row."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from morph_trl.data.attachments import ATTACHMENTS, DOCUMENT
from morph_trl.data.cache import MAX_PROBLEMS
from morph_trl.data.documents import read_document
from morph_trl.data.examples import digest
from morph_trl.data.media_files import media_files
from morph_trl.data.media_ids import MEDIA_COLUMNS
from morph_trl.data.problems import BrokenRow, Problem
from morph_trl.data.read import Reading

# By column: what opens one cell, and raises BrokenRow with the cause if it cannot.
CHECKS: dict[str, Callable[[Any], object]] = {DOCUMENT: read_document} | {
    column: partial(media_files, column) for column in MEDIA_COLUMNS
}


def with_files_checked(reading: Reading, skip_broken: bool, columns: Collection[Any] = ATTACHMENTS) -> Reading:
    """`reading`, in which a row is broken too if what it attaches in one of `columns` cannot be read."""
    if reading.kind == "text":  # which asks nothing, so that its `document` is only a label
        columns = [column for column in columns if column != DOCUMENT]
    causes: dict[int, str] = {}
    for column in [name for name in CHECKS if name in columns and name in reading.dataset.column_names]:
        known: dict[int, str | None] = {}  # many rows ask about one file
        cells = tqdm(reading.dataset[column], f"Checking `{column}`", unit="row", delay=3, leave=False)
        for index, cell in enumerate(cells):
            if cell and (key := digest(cell)) not in known:
                known[key] = _cause(column, cell)
            if cell and (cause := known[key]):
                causes.setdefault(index, cause)
    if not causes:
        return reading
    kept = np.setdiff1d(np.arange(len(reading.dataset)), list(causes))
    error = not (skip_broken and len(kept))
    found = [Problem(*reading.locate(index), "broken", causes[index], error) for index in sorted(causes)[:MAX_PROBLEMS]]
    return replace(
        reading,
        dataset=reading.dataset.select(kept),
        problems=reading.problems + found,
        counts=reading.counts + Counter(broken=len(causes)),
        _places=reading._places[kept],
    )


def _cause(column: str, cell: Any) -> str | None:
    try:
        CHECKS[column](cell)
    except BrokenRow as broken:
        return str(broken)
    return None
