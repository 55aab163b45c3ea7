"""The training commands: one for each entry of `METHODS`, and `morph`."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from morph_trl.feature import FUNCTIONS
from morph_trl.pipeline.stage import dry_run, run_stage
from morph_trl.stage.options import Stage
from morph_trl.stage.parsing import stage_from_command


def main(argv: list[str], method: str) -> None:
    _run(partial(stage_from_command, method), argv)


def morph(argv: list[str]) -> None:
    _run(resolve_name(FUNCTIONS["morph_stage"]), argv)


def _run(parse: Callable[[list[str]], Stage], argv: list[str]) -> None:
    flags = [flag for flag in argv if flag not in ("--dry_run", "--dry-run")]
    (run_stage if flags == argv else dry_run)(parse(flags))


sft, dpo, grpo, latent = (partial(main, method=name) for name in ("sft", "dpo", "grpo", "latent"))  # released names
