"""Tokens a second of `morph-trl serve` for one client and for many, and whether their greedy answers agree.

    python -m benchmarks.serving MODEL [--data FILE] [--clients 16] [--requests 32] [--max_tokens 128] [--stream]

The clients are threads with the `openai` package, on the server's own cores. `--data` has the messages in `text`.
"""

import argparse
import json
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from openai import OpenAI

from benchmarks.commands import COMMAND
from morph_trl.data.formats.files import read_records

TOPICS = ["rivers", "bread", "trains", "bees", "chess", "volcanoes", "glass", "sleep"]
TOPICS += ["maps", "tea", "bridges", "owls", "paper", "tides", "clocks", "salt"]
FORMS = ("Explain {} to a child.", "Write a short story about {}.")


def ask(client: OpenAI, max_tokens: int, stream: bool, text: str) -> tuple[str, int]:
    """The answer, and its number of tokens."""
    options = {"model": "", "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": max_tokens}
    if not stream:
        answer = client.chat.completions.create(**options)
        return answer.choices[0].message.content, answer.usage.completion_tokens
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    return "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage.completion_tokens


def measure(url: str, texts: list[str], args: argparse.Namespace) -> dict[str, float]:
    result, answers = {}, []
    one = partial(ask, OpenAI(base_url=url, api_key="none"), args.max_tokens, args.stream)
    one("Hello.")
    for clients in (1, args.clients):
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            answers.append(list(pool.map(one, texts)))
        seconds = time.perf_counter() - start
        result[f"tokens_per_second_{clients}"] = round(sum(tokens for _, tokens in answers[-1]) / seconds, 1)
        result[f"requests_per_second_{clients}"] = round(len(texts) / seconds, 2)
    return result | {"requests": len(texts), "same_answers": sum(a == b for a, b in zip(*answers, strict=True))}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--max_tokens", type=int, default=128)
    parser.add_argument("--stream", action="store_true")
    args = parser.parse_args(argv)
    texts = [form.format(topic) for form in FORMS for topic in TOPICS]
    texts = [record.data["text"] for record in read_records(args.data)] if args.data else texts
    texts = random.Random(0).sample(texts, min(args.requests, len(texts)))
    with subprocess.Popen([*COMMAND, "serve", args.model, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            print(json.dumps(measure(url, texts, args)))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
