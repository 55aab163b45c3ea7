"""The training commands: one for each entry of `METHODS`, and `morph`."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from morph_trl.cli.output import emit
from morph_trl.feature import FUNCTIONS
from morph_trl.pipeline.stage import run_stage
from morph_trl.stage.options import Stage
from morph_trl.stage.parsing import stage_from_command
from morph_trl.utils.types import JsonDict


def main(argv: list[str], method: str) -> None:
    _run(partial(stage_from_command, method), argv)


def morph(argv: list[str]) -> None:
    _run(resolve_name(FUNCTIONS["morph_stage"]), argv)


def _run(parse: Callable[[list[str]], Stage], argv: list[str]) -> None:
    flags = [flag for flag in argv if flag not in ("--dry_run", "--dry-run")]
    if flags == argv:
        return run_stage(parse(flags))
    from morph_trl.pipeline.dry_run import dry_run

    emit(lambda: dry_run(parse([flag for flag in flags if flag != "--json"])), _show, "--json" in flags)


def _show(result: JsonDict) -> None:
    seconds = result["seconds"]
    duration = f"{seconds / 3600:.1f} hours" if seconds > 7200 else f"{seconds / 60:.0f} minutes"
    print(
        f"The run would take {result['steps']:,} steps and about {duration if seconds > 120 else f'{seconds:.0f} s'}, "
        f"with a peak memory of {result['peak_memory_gb']:.2f} GB, of {result['available_memory_gb']:.1f} GB available."
    )
    if result["advice"]:
        print("That is close to the limit. In this order, try to:", *result["advice"], sep="\n  ")


sft, dpo, grpo, latent = (partial(main, method=name) for name in ("sft", "dpo", "grpo", "latent"))  # released names
