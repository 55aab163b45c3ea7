"""Starting the server: the port is taken and the options are checked before the weights load."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn

from morph_trl.fastpath.packing import Weights
from morph_trl.fastpath.sampler import Sampler
from morph_trl.models import loading
from morph_trl.serving.app import Limits, create_app, is_loopback
from morph_trl.serving.engine import Engine
from morph_trl.serving.planning import Planner
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger

_GRACE_SECONDS = 5  # for open requests, after a signal


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The command's flags."""

    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    name: str | None = None
    batch_size: int = 32
    max_queue: int = 256
    max_request_mb: float = 8.0
    max_new_tokens: int = 1024
    ignore_job: bool = False
    decode_weights: Weights | None = None
    dtype: str | None = None
    load_in_4bit: bool | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        for name, lowest in (("batch_size", 1), ("max_queue", 0), ("max_new_tokens", 1), ("max_request_mb", 0.001)):
            if not lowest <= getattr(self, name) < float("inf"):
                raise MorphError(f"--{name} must be at least {lowest}.")
        if self.api_key is not None and not self.api_key.strip():
            raise MorphError("The API key is empty. Give one, or none at all.")


@dataclass
class Service:
    engine: Engine
    server: uvicorn.Server
    listener: socket.socket

    @property
    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"

    def run(self) -> None:
        """Until a signal comes, or `server.should_exit` is set."""
        self.server.run([self.listener])


@contextmanager
def open_service(options: ServeOptions) -> Iterator[Service]:
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, OverflowError) as error:
        raise MorphError(f"Cannot listen on {options.host}, port {options.port}: {error}. Choose another.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
        if not (options.api_key or is_loopback(options.host)):
            logger.warning(f"Anyone who can reach {options.host} can use the model. Set --api_key.")
        trust = options.trust_remote_code
        tokenizer = loading.load_tokenizer(options.model, trust_remote_code=trust)
        planner = Planner(options.model, tokenizer, options.max_new_tokens, options.ignore_job)
        if (job := planner.chat.job).pattern:
            logger.info(
                f"Each user message goes into the prompt {job.pattern!r}" + f", for {job.task}." * bool(job.task)
            )
        model, _ = loading.load_model(
            options.model, dtype=options.dtype, load_in_4bit=options.load_in_4bit, trust_remote_code=trust
        )
        with Engine(Sampler(model, options.decode_weights), planner, options.batch_size) as engine:
            # A folder's own name says enough, and its path may be private.
            name = options.name or (
                Path(options.model).resolve().name if Path(options.model).is_dir() else options.model
            )
            app = create_app(
                engine, name, Limits(options.api_key, int(options.max_request_mb * 1e6), options.max_queue)
            )
            config = uvicorn.Config(app, log_level="warning", log_config=None, timeout_graceful_shutdown=_GRACE_SECONDS)
            yield Service(engine, uvicorn.Server(config), listener)
