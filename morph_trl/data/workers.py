"""Computing a sequence of results in forked worker processes.

A forked worker inherits the dataset and the tokenizer, so neither is copied, and it never imports the user's script
again. A worker waits while its results are unread, so memory does not grow with the dataset.
"""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

T = TypeVar("T")

MAX_WORKERS = 8
ROWS_PER_WORKER = 2000  # fewer do not repay the fork


def can_fork() -> bool:
    """Whether workers can be forked. Windows cannot fork, macOS cannot safely, and a daemon may have no children."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def default_workers(rows: int) -> int:
    """The number of processes for a dataset of this size. Of a machine's ranks, the first fills the cache alone."""
    if not can_fork() or os.environ.get("LOCAL_RANK", "0") not in ("0", "-1"):
        return 1
    return max(1, min(len(os.sched_getaffinity(0)), MAX_WORKERS, rows // ROWS_PER_WORKER))


def forked_map(function: Callable[[int], T], items: Sequence[int], workers: int) -> Generator[T, None, None]:
    """`map(function, items)` in `workers` processes, which start at the first `next` and end when this is closed.

    The calling process takes over from a worker that cannot start, dies or raises. So an error is raised here, at the
    same item as without workers.
    """
    workers = min(workers, len(items))
    if workers < 2:
        yield from map(function, items)
        return
    receivers: dict[int, Connection] = {}
    processes: list[BaseProcess] = []
    try:
        with suppress(OSError):
            for worker in range(workers):
                receivers[worker], sender = multiprocessing.Pipe()
                with sender:
                    arguments = (function, items[worker::workers], sender, list(receivers.values()))
                    process = multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True)
                    process.start()
                    processes.append(process)
        for position, item in enumerate(items):
            received = []
            if receiver := receivers.get(position % workers):
                with suppress(EOFError, OSError):
                    received.append(receiver.recv())
            yield received[0] if received else function(item)
    finally:
        for started in processes:
            started.kill()
            started.join()
        for receiver in receivers.values():
            receiver.close()


def _work(function: Callable[[int], T], items: Sequence[int], sender: Connection, inherited: list[Connection]) -> None:
    for receiver in inherited:  # so that `send` fails, and this worker ends, if the parent is killed
        receiver.close()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the parent's handlers save and clean up
    gc.freeze()  # a collection would copy every page of the parent's objects
    gc.set_threshold(100_000)  # or it walks each batch's lists many times, to free nothing
    os.putenv("TOKENIZERS_PARALLELISM", "false")  # the parent's thread pool does not survive the fork
    with suppress(Exception):  # the parent repeats the item, and raises
        for item in items:
            sender.send(function(item))
