"""The HTTP side: routes, the API key, and the limits on a request's size and on the queue."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import cast
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.responses import Response as HttpResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from morph_trl.serving.choice import Delta
from morph_trl.serving.engine import Accepted, Engine, Event, Work
from morph_trl.serving.protocol import ChatRequest, CompletionRequest, Request, RequestError
from morph_trl.serving.responses import Response
from morph_trl.utils.types import JsonDict

_GONE = 499  # nginx's status for a client that has closed its connection


@dataclass(frozen=True)
class Limits:
    """What the server takes.

    Args:
        api_key: If set, every request to `/v1` must have it as its bearer token.
        max_queue: The most choices that may wait beside those that are being generated.
    """

    api_key: str | None
    max_request_bytes: int
    max_queue: int


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host or "").is_loopback
    return False


class _Exchange:
    """One request's events, from the engine's thread. It ends, and its work with it, when its client has gone."""

    def __init__(self, engine: Engine, http: HttpRequest, request: Request, open_choices: dict["_Exchange", int]):
        self._loop, self._events, self._open = asyncio.get_running_loop(), asyncio.Queue[Event](), open_choices
        self._work, self._watcher = Work(request, self._emit), asyncio.create_task(self._watch(http))
        engine.submit(self._work)

    def _emit(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch(self, http: HttpRequest) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(RequestError("The client has gone.", _GONE))
        self.close()

    async def next(self) -> Accepted | Delta:
        if isinstance(event := await self._events.get(), RequestError):
            raise event
        return event

    async def deltas(self, response: Response) -> AsyncIterator[Delta]:
        try:
            while not response.complete:
                response.add(delta := cast(Delta, await self.next()))
                yield delta
        finally:
            self.close()

    def close(self) -> None:
        self._work.cancel()
        self._watcher.cancel()
        self._open.pop(self, None)


def create_app(engine: Engine, name: str, limits: Limits) -> FastAPI:
    """`name` is the model's id."""
    open_choices: dict[_Exchange, int] = {}
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "morph-trl"}

    async def authorize(http: HttpRequest) -> None:
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        if limits.api_key is None:
            # Any web page can make a browser send requests to localhost.
            if (origin := http.headers.get("origin")) and not is_loopback(urlsplit(origin).hostname):
                raise RequestError("A web page may use this server only with an API key.", 403)
        elif scheme.lower() != "bearer" or not hmac.compare_digest(token.encode("latin-1"), limits.api_key.encode()):
            raise RequestError("The API key is missing or wrong.", 401, "invalid_api_key")

    async def answer(http: HttpRequest, kind: type[Request]) -> HttpResponse:
        request = await _read(http, kind, limits.max_request_bytes)
        prompts = getattr(request, "prompt", None)
        choices, room = (
            request.n * (len(prompts) if isinstance(prompts, list) else 1),
            engine.batch_size + limits.max_queue,
        )
        if choices > room:
            raise RequestError(f"The request has {choices:,} choices, and the server takes {room:,} at once.")
        if sum(open_choices.values()) + choices > room:
            raise RequestError("The queue is full. Try again soon.", 429, "rate_limit_exceeded")
        open_choices[exchange := _Exchange(engine, http, request, open_choices)] = choices
        try:
            response = Response(kind is ChatRequest, name, cast(Accepted, await exchange.next()))
        except BaseException:
            exchange.close()
            raise
        if request.stream:
            events = _server_sent_events(exchange, response, request.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for _ in exchange.deltas(response):
            pass
        return JSONResponse(response.body())

    app, guarded = FastAPI(openapi_url=None), [Depends(authorize)]

    @app.get("/health")
    async def health() -> JsonDict:
        return {"status": "ok"}

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> JsonDict:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{wanted:path}", dependencies=guarded)
    async def one_model(wanted: str) -> JsonDict:
        if wanted != name:
            raise RequestError(f"The only model here is {name!r}.", 404, "model_not_found")
        return model

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat_completions(http: HttpRequest) -> HttpResponse:
        return await answer(http, ChatRequest)

    @app.post("/v1/completions", dependencies=guarded)
    async def completions(http: HttpRequest) -> HttpResponse:
        return await answer(http, CompletionRequest)

    @app.exception_handler(RequestError)
    @app.exception_handler(HTTPException)
    async def refuse(_: HttpRequest, error: Exception) -> HttpResponse:
        own = error if isinstance(error, RequestError) else RequestError(error.detail, error.status_code)  # type: ignore[attr-defined]
        return JSONResponse(own.body(), own.status, {"Retry-After": "1"} if own.status == 429 else None)

    return app


async def _read(http: HttpRequest, kind: type[Request], limit: int) -> Request:
    body, too_large = (
        bytearray(),
        RequestError(f"A request may have at most {limit:,} bytes.", 413, "request_too_large"),
    )
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for chunk in http.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return kind.model_validate_json(body)  # which also refuses lone surrogates and very deep nesting
    except ClientDisconnect:
        raise RequestError("The client has gone.", _GONE) from None
    except ValidationError as invalid:
        error = max(invalid.errors(), key=lambda one: len(one["loc"]))  # of a union, the side that came furthest
        cause = "is not supported" if error["type"] == "extra_forbidden" else f"is not valid: {error['msg']}"
        place = ".".join(str(part) for part in error["loc"] if "[" not in str(part))[:200]
        subject, param = f"`{place}`" if place else "The body", place.partition(".")[0] or None
        raise RequestError(f"{subject} {cause}.", param=param) from None


async def _server_sent_events(exchange: _Exchange, response: Response, with_usage: bool) -> AsyncIterator[str]:
    try:
        async for delta in exchange.deltas(response):
            yield f"data: {json.dumps(response.chunk(delta))}\n\n"
        if with_usage:
            yield f"data: {json.dumps(response.chunk(None))}\n\n"
    except RequestError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    yield "data: [DONE]\n\n"
