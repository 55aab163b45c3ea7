"""A client of OpenAI's chat completions protocol, which vLLM, llama.cpp's server and Ollama speak too."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import printable
from morph_trl.utils.types import JsonDict, Message

CONCURRENT_REQUESTS = 8
TIMEOUT = (10, 300)  # seconds: to connect, and to wait for the reply
# Waits 0, 1, 2, 4 and 8 seconds, or as long as the server's `Retry-After` says.
RETRY = Retry(
    5,
    backoff_factor=0.5,
    status_forcelist=(408, 409, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)


class RequestRejected(MorphError):
    """The server cannot take this request, for example for its length. It may take others."""


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise MorphError(f"The endpoint's URL cannot be read: {error}.") from error
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise MorphError(f"An endpoint's URL looks like http://localhost:8000/v1, not {url!r:.80}.")
    if parts.username or parts.password or parts.query:
        raise MorphError("An endpoint's URL is saved with the run, so it takes no password or query. Use an API key.")


class Endpoint:
    """The `model` that is served at `url`, which ends in `/v1` on most servers."""

    def __init__(self, url: str, model: str, api_key: str | None = None) -> None:
        check_url(url)
        self.url, self.model = f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions", model
        self._key = (api_key or "").strip()

    def replies(self, conversations: Sequence[list[Message]]) -> Iterator[str]:
        """The greedy reply to each, in order. A refusal, which has no content, gives ""."""
        # No token limit: servers disagree on whether it is called `max_tokens` or `max_completion_tokens`.
        for answer in self.answers([{"messages": turns, "temperature": 0} for turns in conversations]):
            if isinstance(answer, RequestRejected):
                raise answer
            yield answer[0]

    def answers(self, bodies: Sequence[JsonDict]) -> Iterator[tuple[str, bool] | RequestRejected]:
        """For each request's body, the reply and whether it ended by itself."""
        with requests.Session() as session, ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            session.mount(self.url, HTTPAdapter(max_retries=RETRY))
            yield from pool.map(lambda body: self._reply(session, {"model": self.model, **body}), bodies)

    def _reply(self, session: requests.Session, body: JsonDict) -> tuple[str, bool] | RequestRejected:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            response = session.post(self.url, json=body, headers=headers, timeout=TIMEOUT, allow_redirects=False)
        except requests.RequestException as error:
            raise MorphError(f"{self.url} does not answer ({type(error).__name__}). Is the server running?") from error
        if response.status_code != requests.codes.ok:
            message = f"{self.url} answered {response.status_code}: {self._excerpt(response)}"
            if response.status_code in (400, 413, 422):
                return RequestRejected(message)
            raise MorphError(message)
        try:
            choice = response.json()["choices"][0]
            content, ended = choice["message"].get("content"), choice.get("finish_reason") in ("stop", None)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise MorphError(f"{self.url} did not answer with a chat completion: {self._excerpt(response)}") from error
        return content if isinstance(content, str) else "", ended

    def _excerpt(self, response: requests.Response) -> str:
        return printable((response.text.replace(self._key, "***") if self._key else response.text)[:300])
