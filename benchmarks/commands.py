"""Running `morph-trl` as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

COMMAND = [sys.executable, "-m", "morph_trl"]


@dataclass
class Finished:
    seconds: float  # with the imports and the loading
    peak_memory_gb: float
    output: str

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.output)


def run(*words: object) -> Finished:
    start = time.perf_counter()
    with subprocess.Popen([*COMMAND, *map(str, words)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"morph-trl {words[0]} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(round(time.perf_counter() - start, 1), round(peak / 1e9, 2), output)
