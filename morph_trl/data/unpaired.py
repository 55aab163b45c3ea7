"""Preference pairs as rows with a label: each gives its chosen side, and then its rejected one."""

from morph_trl.data.batches import Batch, rows_of
from morph_trl.data.examples import split_pair
from morph_trl.data.templates import columns_of
from morph_trl.feature import Rows

_PAIR = ("prompt", "chosen", "rejected")


def unpaired(dataset: Rows) -> Rows:
    """Row `i` of a preference dataset becomes the rows `2 i` and `2 i + 1`. Any other dataset is returned as it is."""
    if not {"chosen", "rejected"} <= {*(names := columns_of(dataset))}:
        return dataset
    return dataset.map(_two_rows_each, batched=True, remove_columns=names)


def _two_rows_each(batch: Batch) -> Batch:
    pairs = list(map(split_pair, rows_of(batch)))
    others = {name: [cell for cell in cells for _ in range(2)] for name, cells in batch.items() if name not in _PAIR}
    return others | {
        "prompt": [prompt for prompt, *sides in pairs for _ in sides],
        # Equal sides would train one text as good and as bad. With no answer, both rows are left out.
        "completion": [side if sides[0] != sides[1] else side and side[:0] for _, *sides in pairs for side in sides],
        "label": [True, False] * len(pairs),
    }
