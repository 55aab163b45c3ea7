"""`morph-trl chat`: talk to a model."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TextIO, get_args

from transformers import set_seed

from morph_trl.cli.flags import add_job_flag, add_loading_flags, add_tool_flags
from morph_trl.evaluation.completions import Decoding
from morph_trl.evaluation.conversation import Conversation
from morph_trl.evaluation.hooks import FeatureOptions
from morph_trl.fastpath.packing import Weights
from morph_trl.models import loading
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger, printable
from morph_trl.utils.types import Model


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl chat",
        description="Talk to a model, in the template that it was trained with. Each line, typed or piped, is a "
        "message, and standard output holds the answers alone: reasoning goes to standard error. "
        "/clear starts again; /exit or Ctrl-D ends.",
    )
    parser.add_argument("model", metavar="MODEL", type=os.path.expanduser, help="a folder or a Hub id")
    parser.add_argument("--skill", help="one of the `skill_token`s that the model was trained on")
    parser.add_argument("--system", metavar="TEXT", help="the system message (default: as in training)")
    parser.add_argument(
        "--document", metavar="FILE", type=os.path.expanduser, help="a text, Markdown or PDF file to ask about"
    )
    parser.add_argument("--image", metavar="FILE", action="append", help="an image to ask about; repeat it for more")
    parser.add_argument("--video", metavar="FILE", action="append", help="a video to ask about; repeat it for more")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0 (greedy)")
    parser.add_argument("--max_new_tokens", type=int, default=512, help="of one answer (default: 512)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: 0)")
    parser.add_argument(
        "--decode_weights",
        choices=get_args(Weights),
        help="on a CPU: 8bit is the fastest, and exact the slowest (default: 16bit, where that is faster)",
    )
    add_job_flag(parser)
    add_tool_flags(parser)
    add_loading_flags(parser)
    try:
        _chat(parser.parse_args(argv))
    except MorphError as error:  # it may quote the model's files
        raise MorphError(printable(str(error))) from error
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`. Python flushes stdout again at exit, so redirect it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _chat(args: argparse.Namespace) -> None:
    decoding = Decoding(1, args.temperature, args.max_new_tokens, 1, args.seed)
    tokenizer = loading.load_tokenizer(args.model, trust_remote_code=args.trust_remote_code)
    attached = {"document": args.document, "images": args.image, "videos": args.video}
    options = FeatureOptions(tools=args.tools, max_tool_calls=args.max_tool_calls, skill=args.skill, **attached)
    conversation = Conversation(
        args.model, tokenizer, decoding, args.system, options, args.decode_weights, args.ignore_job
    )
    model, _ = loading.load_model(
        args.model, dtype=args.dtype, load_in_4bit=args.load_in_4bit, trust_remote_code=args.trust_remote_code
    )
    conversation.sampler(model)  # refuses unusable weights before the first message
    set_seed(args.seed)
    interactive = sys.stdin.isatty()
    for line in _typed_lines() if interactive else _piped_lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/clear":
            conversation.turns.clear()
        elif line.strip():
            try:
                _answer(conversation, model, line)
            except (MorphError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                logger.warning(printable(str(error)) or "Stopped. That exchange is forgotten.")


def _answer(conversation: Conversation, model: Model, line: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in line):  # undecodable bytes, under surrogateescape
        raise _undecodable()
    try:
        finished = conversation.answer(model, line, partial(_write, sys.stdout), partial(_write, sys.stderr))
    finally:
        print(flush=True)
    if conversation.confidence is not None:
        logger.info(f"confidence {conversation.confidence:.3f}")
    if not finished:
        limits = "--max_new_tokens, --max_tool_calls" if conversation.tools else "--max_new_tokens"
        logger.warning(f"The answer was cut off, by {limits} or at the end of the model's context.")


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none
        import readline  # noqa: F401  (which gives `input` line editing)
    logger.info("/clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():  # keep the prompt out of a file of answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


def _piped_lines() -> Iterator[str]:
    try:
        yield from (line.rstrip("\r\n").removeprefix("\ufeff") for line in sys.stdin)
    except UnicodeDecodeError as error:
        raise _undecodable() from error


def _undecodable() -> MorphError:
    return MorphError(f"Standard input is not {sys.stdin.encoding} text. Convert it, or set PYTHONIOENCODING.")
