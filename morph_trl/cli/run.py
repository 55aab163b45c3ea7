"""`morph-trl run`: a whole pipeline."""

import argparse

from morph_trl.cli.flags import settle_sources
from morph_trl.cli.output import emit
from morph_trl.cli.tables import print_columns
from morph_trl.stage.recipes import read_mapping
from morph_trl.stage.yaml_values import TEXT_OPTIONS, load_yaml
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import with_interval
from morph_trl.utils.types import Json, JsonDict

_TEXT = ("model_name_or_path", "output_dir", "task_options", "tokenizer")
_SOURCES = ("data", "test_data")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="morph-trl run",
        description="Run a pipeline's stages in order. A second call skips those that are finished and unchanged.",
        epilog="Any other `--key value` overrides the YAML in every stage that has the key: "
        "--model_name_or_path M, --output_dir D, --max_steps 10, --limit 50.",
        allow_abbrev=False,
    )
    recipe = parser.add_argument(
        "recipe", metavar="RECIPE", nargs="?", help="a YAML file, or a bundled one such as arithmetic"
    )
    parser.add_argument(
        "--data", nargs="+", action="extend", help="the task's training source: a file, a folder or a Hub id"
    )
    parser.add_argument(
        "--test_data", nargs="+", action="extend", help="its held-out source; translation takes several"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args, rest = parser.parse_known_args(argv)
    settle_sources(args, [recipe], *_SOURCES)
    if args.recipe is None:
        parser.error("RECIPE is required")
    overrides = _overrides(rest)
    if "dry_run" in overrides:
        raise MorphError(
            "--dry_run measures one stage, since a later one needs the model of an earlier. Use it with `sft`, `dpo` "
            "or `grpo` and the stage's --config. A pipeline checks all of its stages before the first runs."
        )
    if sources := {name: getattr(args, name) for name in _SOURCES if getattr(args, name) is not None}:
        overrides["task_options"] = read_mapping("task_options", overrides.get("task_options")) | sources

    from morph_trl.pipeline.run import run_pipeline
    from morph_trl.pipeline.spec import read_pipeline

    pipeline = read_pipeline(args.recipe, overrides)
    emit(lambda: run_pipeline(pipeline), _show, args.json)


def _overrides(words: list[str]) -> JsonDict:
    """Parse `--key value`, `--key=value`, `--key a b` and a bare `--key`. Values are read as YAML."""
    values: dict[str, list[str]] = {}
    current = None
    for word in words:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            current = values[key.replace("-", "_")] = [value] if equals else []
        elif current is None:
            raise MorphError(f"Unexpected {word!r}. The recipe comes first, then `--key value` pairs.")
        else:
            current.append(word)
    if several := [key for key in _TEXT if len(values.get(key, ())) > 1]:
        raise MorphError(
            f"--{several[0]} takes one value, not {' '.join(values[several[0]])!r}. Quote it if it has spaces."
        )
    read = {key: [_value(key, text) for text in texts] for key, texts in values.items()}
    return {key: found[0] if len(found) == 1 else found or True for key, found in read.items()}


def _value(key: str, text: str) -> Json:
    if key in _TEXT or key in TEXT_OPTIONS and text != "null":
        return text
    return load_yaml(text, f"the value of --{key}", key)


def _show(result: JsonDict) -> None:
    evaluated = [stage for stage in result["stages"] if "metrics" in stage]
    names = list(dict.fromkeys(name for stage in evaluated for name in stage["metrics"]))
    columns = {name: [stage["metrics"].get(name) for stage in evaluated] for name in names}
    cells = [(name, [with_interval(entry) if entry else "" for entry in column]) for name, column in columns.items()]
    gains = [stage.get("difference", {}).get(names[0]) for stage in evaluated] if names else []
    if any(gains):
        cells.insert(1, ("paired gain", [with_interval(gain, "+") if gain else "" for gain in gains]))
    labels = [("model", [s["title"] for s in evaluated]), ("prompts", [str(s["prompts"]) for s in evaluated])]
    print()
    print_columns(labels, cells)
    if evaluated:
        gain = " A gain is over the row before, or the one named in `against`." if any(gains) else ""
        print(f"Ranges are 95% intervals over the held-out prompts.{gain}")
    comparisons = [stage["facts"].get("conclusion") for stage in evaluated]
    for line in dict.fromkeys([*comparisons, result["conclusion"], *result["flags"]]):
        if line:
            print(line)
    print(f"Took {result['seconds']:.0f} s, with a peak memory of {result['peak_memory_gb']:.2f} GB.")
    print(f"Model:  {result['model']}\nReport: {result['report']}")
    for warning in result["warnings"]:
        print(f"warning: {warning}")
