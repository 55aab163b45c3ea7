"""The one thread that runs the model. A new request joins the running batch at its next step."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import product
from queue import SimpleQueue

from morph_trl.evaluation.completions import context_length
from morph_trl.fastpath.guided import GuidedRequest
from morph_trl.fastpath.guided_sampler import GuidedSampler
from morph_trl.fastpath.sampler import Sampler
from morph_trl.models.hardware import is_out_of_memory
from morph_trl.serving.choice import Choice, Delta
from morph_trl.serving.planning import Planner
from morph_trl.serving.protocol import Request, RequestError
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger

_NO_LIMIT = 2**20  # tokens, for a model that states no context length


@dataclass(frozen=True)
class Accepted:
    """The request is valid, and its choices will run."""

    prompt_tokens: int
    choices: int


Event = Accepted | Delta | RequestError


@dataclass(eq=False)
class Work:
    """One request. `emit` gets `Accepted` and then its choices' deltas, or else an error, in the engine's thread."""

    request: Request
    emit: Callable[[Event], None]
    choices: list[Choice] = field(default_factory=list)
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        for choice in self.choices:
            choice.cancel()


class Engine:
    """A context in which the thread runs.

    Args:
        batch_size: The most choices that are generated at once.
    """

    def __init__(self, sampler: Sampler, planner: Planner, batch_size: int) -> None:
        self.sampler, self.planner, self.batch_size = sampler, planner, batch_size
        self._inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._waiting: deque[GuidedRequest] = deque()
        self._open: list[Work] = []
        self._ready: Future[None] = Future()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def __enter__(self) -> Engine:
        self._thread.start()
        self._ready.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, work: Work) -> None:
        self._inbox.put(work)

    def _run(self) -> None:
        limit = context_length(self.sampler.model) or _NO_LIMIT
        try:
            with self.sampler.prepared(self.batch_size, limit) as backbone:
                self._ready.set_result(None)
                while not self._closing:
                    self._serve(GuidedSampler(self.sampler, backbone, self.batch_size, limit))
        except Exception as error:
            self._ready.set_exception(error)

    def _serve(self, guided: GuidedSampler) -> None:
        """Returns to close, or after a failure, which ends the requests of that batch and no later one."""
        try:
            while not self._closing:
                self._admit(guided, self._inbox.get())
                self._admit_all(guided)
                for _ in guided.run(self._waiting):
                    self._admit_all(guided)
        except Exception as error:
            if short := is_out_of_memory(error):
                self.batch_size = max(self.batch_size // 2, 1)
            logger.error(f"A batch failed: {error!r:.500}" + f" Batches now have {self.batch_size} rows." * short)
            message = str(error) if isinstance(error, MorphError) else "The model failed. The server's log says why."
            for work in self._open:
                work.cancel()
                work.emit(RequestError("The server ran out of memory." if short else message, 503 if short else 500))
            self._open.clear()
            self._waiting.clear()

    def _admit_all(self, guided: GuidedSampler) -> None:
        while not self._inbox.empty():
            self._admit(guided, self._inbox.get())
        while self._waiting and self._waiting[0].guide.done:  # its client has gone
            self._waiting.popleft()

    def _admit(self, guided: GuidedSampler, work: Work | None) -> None:
        self._open = [other for other in self._open if not all(choice.done for choice in other.choices)]
        if work is None:
            self._closing = True
            for other in self._open:
                other.cancel()
            return
        if work.cancelled:
            return
        try:
            plans = self.planner.plans(self.sampler.model, work.request)
            numbered = enumerate(plan for plan, _ in product(plans, range(work.request.n)))
            choices = [Choice(i, plan, work.request, self.planner.tokenizer, work.emit) for i, plan in numbered]
            rows = [guided.request(choice.plan.ids, choice) for choice in choices]
        except RequestError as error:
            return work.emit(error)
        except MorphError as error:
            return work.emit(RequestError(str(error)))
        except Exception as error:  # one request must not end the others
            logger.error(f"A request failed: {error!r:.500}")
            return work.emit(RequestError("The request could not be turned into a prompt.", 500))
        work.choices = choices
        if not work.cancelled:  # which is read after `choices` is set, so that no cancellation is missed
            work.emit(Accepted(sum(len(plan.ids) for plan in plans), len(choices)))
            self._open.append(work)
            self._waiting.extend(rows)
