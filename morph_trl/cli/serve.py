"""`morph-trl serve`: answer requests in OpenAI's protocol."""

import argparse
import os
from importlib.util import find_spec
from typing import get_args

from morph_trl.cli.flags import add_job_flag, add_loading_flags
from morph_trl.fastpath.packing import Weights
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger

KEY_VARIABLE = "MORPH_TRL_API_KEY"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="morph-trl serve",
        description="Serve /v1/models, /v1/chat/completions and /v1/completions. Concurrent requests are batched. "
        "A classifier or an extractor takes its text as the user's message.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("model", metavar="MODEL", type=os.path.expanduser, help="a folder or a Hub id")
    parser.add_argument("--host", help="default: 127.0.0.1, which only this machine can reach")
    parser.add_argument("--port", type=int, help="default: 8000")
    parser.add_argument(
        "--api_key", metavar="KEY", help=f"which requests must have (default: ${KEY_VARIABLE}, or none)"
    )
    parser.add_argument("--name", help="the model's id (default: its folder's name)")
    parser.add_argument("--batch_size", type=int, help="most answers at once (default: 32)")
    parser.add_argument("--max_queue", type=int, help="most answers that wait; then 429 (default: 256)")
    parser.add_argument("--max_request_mb", type=float, help="the largest request; then 413 (default: 8)")
    parser.add_argument("--max_new_tokens", type=int, help="for a chat request that names no limit (default: 1024)")
    parser.add_argument("--decode_weights", choices=get_args(Weights), help="on a CPU, as in `chat`")
    add_job_flag(parser)
    add_loading_flags(parser)
    args = parser.parse_args(argv)
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise MorphError("`serve` needs FastAPI and uvicorn. Install them with: pip install 'morph-trl[serve]'")

    from morph_trl.serving.server import ServeOptions, open_service

    vars(args).setdefault("api_key", os.environ.get(KEY_VARIABLE))
    with open_service(ServeOptions(**vars(args))) as service:
        logger.info(f"Serving {args.model} at {service.url}. Ctrl-C stops.")
        service.run()
    return 0
