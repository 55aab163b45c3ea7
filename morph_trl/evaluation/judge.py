"""A language model as a reward: it scores each completion against the user's rubric."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

import datasets
import torch

from morph_trl.data.chat import escape_special_tokens
from morph_trl.data.templates import encode_prompt, stop_token_ids, text_and_end
from morph_trl.evaluation.completions import context_length
from morph_trl.evaluation.endpoint import Endpoint
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.loading import load_model, load_tokenizer
from morph_trl.models.saved import fingerprint
from morph_trl.rewards.completions import Completion
from morph_trl.rewards.rubric import judge_question, read_score
from morph_trl.utils.digests import digest
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger, printable

API_KEY = "JUDGE_API_KEY"  # not OPENAI_API_KEY, which someone else's recipe could then send to any URL
CACHE_VERSION = 1
_REPLY_TOKENS = 64
Ask = Callable[[list[str]], list[str]]  # questions to replies


class LocalJudge:
    """A frozen chat model, which loads when it is first asked."""

    def __init__(self, path: str, trust_remote_code: bool) -> None:
        self.path, self.trust_remote_code = path, trust_remote_code
        self.tokenizer = load_tokenizer(path, trust_remote_code=trust_remote_code)
        if not self.tokenizer.chat_template:
            raise MorphError(f"The judge {path} has no chat template. Choose an instruction-tuned model.")

    @cached_property
    def sampler(self) -> Sampler:
        with torch.random.fork_rng(devices=[]):  # or training would depend on what the cache held
            return Sampler(load_model(self.path, trust_remote_code=self.trust_remote_code)[0])

    def replies(self, questions: Sequence[str]) -> Iterator[str]:
        """A question that is too long for the model gets an empty reply."""
        tokenizer, stops = self.tokenizer, stop_token_ids(self.tokenizer)
        turns = ([{"role": "user", "content": escape_special_tokens(tokenizer, text)}] for text in questions)
        prompts = [encode_prompt(tokenizer, turn, None, {"enable_thinking": False}) for turn in turns]
        limit = context_length(self.sampler.model)
        fits = [limit is None or len(prompt) + _REPLY_TOKENS <= limit for prompt in prompts]
        asked = [prompt for prompt, fit in zip(prompts, fits, strict=True) if fit]
        generated = iter(self.sampler.generate(asked, Sampling(_REPLY_TOKENS, stops)))
        return (text_and_end(tokenizer, next(generated), stops)[0] if fit else "" for fit in fits)


def open_judge(model: str, url: str | None, trust_remote_code: bool) -> Ask:
    """The arguments are those of `judge_reward`. No weights load and no request is sent before it is asked."""
    if url:
        endpoint = Endpoint(url, model, os.environ.get(API_KEY))
        identity = f"{endpoint.url} {model}"

        def ask(questions: Sequence[str]) -> Iterator[str]:
            return endpoint.replies([[{"role": "user", "content": question}] for question in questions])
    else:
        ask, identity = LocalJudge(model, trust_remote_code).replies, f"{model} {fingerprint(model)}"
    return partial(_cached, ask, identity)


def judge_reward(
    model: str, rubric: str, *, url: str | None = None, trust_remote_code: bool = False
) -> Callable[..., list[float | None]]:
    """A GRPO reward function: a judge's score for each completion, from 0 to 1, or None if its reply cannot be read.

    Replies are cached on disk, so equal completions of a prompt are judged once, in this run or any other.

    Args:
        model: A chat model's folder or Hub id. With `url`, its name on that server.
        rubric: What a good response is, in words.
        url: An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`. The environment variable
            `JUDGE_API_KEY` holds its key, if it needs one.
        trust_remote_code: For a local model, as in Transformers.
    """
    if not isinstance(rubric, str) or not rubric.strip():
        raise MorphError("A judge needs a rubric: a few sentences on what a good response is.")
    ask, warned = open_judge(model, url, trust_remote_code), False

    def judge(prompts: Sequence[Completion], completions: Sequence[Completion], **_: object) -> list[float | None]:
        nonlocal warned
        questions = [judge_question(rubric, *pair) for pair in zip(prompts, completions, strict=True)]
        replies = ask(questions)
        scores = list(map(read_score, replies))
        if None in scores and not warned:
            warned, reply = True, printable(replies[scores.index(None)][:200])
            logger.warning(f"A reply of the judge has no score that can be read, so its reward is None: {reply!r}")
        return scores

    return judge


def _cached(ask: Callable[[Sequence[str]], Iterator[str]], identity: str, questions: list[str]) -> list[str]:
    """Each reply is stored as it arrives, so a failed request loses none before it."""
    file = Path(datasets.config.HF_DATASETS_CACHE, "morph_trl", f"judge-v{CACHE_VERSION}.sqlite")
    keys = {question: digest(ascii([identity, question])) for question in questions}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply BLOB)")

            def stored(question: str) -> tuple[bytes] | None:
                return cache.execute("SELECT reply FROM replies WHERE key = ?", [keys[question]]).fetchone()

            if new := [question for question in keys if not stored(question)]:
                for question, reply in zip(new, ask(new), strict=True):
                    row = [keys[question], reply.encode(errors="replace")]
                    cache.execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", row)
            return [found[0].decode() if found else "" for found in map(stored, questions)]
    except (sqlite3.Error, OSError) as error:
        raise MorphError(
            f"Cannot use the judge's cache {file}: {error}. Delete it, or move HF_DATASETS_CACHE."
        ) from error
