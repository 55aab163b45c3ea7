"""Standard output for commands that take `--json`."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from morph_trl.evaluation.files import is_first_process


def emit(work: Callable[[], dict[str, Any]], show: Callable[[dict[str, Any]], None], as_json: bool) -> dict[str, Any]:
    """Do `work` with all that it prints sent to standard error, then print its result as JSON or through `show`."""
    with redirect_stdout(sys.stderr):
        result = work()
    if not is_first_process():
        return result
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        show(result)
    return result
