"""Parsing a training stage's options from a YAML and from flags with TRL's names."""

import argparse
import math
import os
from collections.abc import Sequence
from dataclasses import fields
from typing import NoReturn

import torch
from transformers import TrainingArguments, get_scheduler
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations
from trl import TrlParser

from morph_trl.methods import METHODS
from morph_trl.stage.hooks import stage_features
from morph_trl.stage.options import DataOptions, ModelOptions, Stage, named_components
from morph_trl.stage.recipes import (
    current_names,
    find_code_beside,
    find_recipe,
    read_columns,
    read_mapping,
    read_recipe,
)
from morph_trl.stage.yaml_values import load_yaml
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.paths import expand_paths
from morph_trl.utils.types import Json, JsonDict

_MAPPINGS = ("kwargs", "config", "options", "columns", "deepspeed")  # suffixes of options that take a mapping
_NULLABLE = (  # options that take null, though it is not their default
    *("max_length", "max_completion_length", "pad_to_multiple_of", "remove_unused_columns"),
    *("shuffle_dataset", "vllm_importance_sampling_clip_max"),
)
_POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("eval_accumulation_steps", "max_length", "max_completion_length", "pad_to_multiple_of", "lora_r"),
    *("num_generations", "num_generations_eval", "num_iterations", "steps_per_generation", "generation_batch_size"),
)
_NON_NEGATIVE = (
    *("learning_rate", "weight_decay", "adam_epsilon", "warmup_steps", "dataset_num_proc"),
    *("dataloader_num_workers", "max_tokens_per_pass", "precompute_ref_batch_size"),
)


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise MorphError(message[:1].upper() + message[1:] + ".")


def option_names(method: str) -> set[str]:
    classes = (DataOptions, ModelOptions, METHODS[method].config_class)
    return {option.name for cls in classes for option in fields(cls) if option.init}


def stage_from_command(method: str, argv: Sequence[str]) -> Stage:
    """Parse a command line. Flags override the `--config` YAML, which is the arithmetic recipe if no data is named."""
    front = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    front.add_argument("--config")
    known, flags = front.parse_known_args(argv)
    names = {flag.partition("=")[0].replace("-", "_") for flag in flags}
    config = known.config or (None if names & {"__dataset_name", "__task"} else f"arithmetic/{method}")
    stage = parse_stage(method, read_stage_recipe(config) if config else {}, flags)
    if config:
        find_code_beside(find_recipe(config), {key: stage.given[key] for key in stage.given if f"__{key}" in names})
    return stage


def read_stage_recipe(config: str) -> JsonDict:
    settings = read_recipe(path := find_recipe(config))
    if "stages" in settings:
        raise MorphError(f"{config} is a pipeline. Start it with `morph-trl run`.")
    find_code_beside(path, settings)
    return settings


def parse_stage(method: str, settings: JsonDict, flags: Sequence[str] = ()) -> Stage:
    """Build a `Stage` from a recipe's `settings` and the `flags` that override them, and check every value."""
    classes: tuple[type, ...] = (DataOptions, ModelOptions, METHODS[method].config_class)
    summary = "Any flag is also a key of the YAML that `--config FILE` names. Flags override the YAML. "
    summary += "`--dry_run` predicts the run's memory and time from a few steps, and writes nothing; it takes `--json`."
    parser = _Parser(classes, prog=f"morph-trl {method}", description=summary, allow_abbrev=False)
    names, settings = option_names(method), dict(settings)
    os.environ.update({key: str(value) for key, value in read_mapping("env", settings.pop("env", None)).items()})
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest in names}
    defaults = {option.name: option.default for cls in classes for option in fields(cls)}
    for key, value in settings.items():
        if key not in names:
            raise unknown(f"{method} option", key, names)
        check_not_blank(key, value, may_be_null=defaults[key] is None and key != "output_dir" or key in _NULLABLE)
        settings[key] = value if key == "components" else _typed(actions[key], value)

    # An absent flag leaves this sentinel in place, which tells typed values from defaults.
    absent = object()
    typed, rest = parser.parse_known_args(flags, argparse.Namespace(**dict.fromkeys(names, absent)))
    if rest:
        raise unknown("flag", rest[0].partition("=")[0], [f"--{name}" for name in names])
    overrides = {key: value for key, value in vars(typed).items() if value is not absent}
    given = expand_paths(current_names(settings) | current_names(overrides))
    for key in ("dataset_name", "eval_data"):  # one source is stored as text
        if isinstance(names_given := given.get(key), list) and len(names_given) == 1:
            given[key] = names_given[0]
    values = {"output_dir": f"output/{method}", "template": "auto", **given}
    for key, value in given.items():  # Transformers would accept only JSON, and of any size
        if key.endswith(("kwargs", "_config", "deepspeed")) and isinstance(value, str) and value.startswith("{"):
            values[key] = load_yaml(value, f"`{key}`", key)
    if (values.get("eval_fraction") or values.get("eval_data")) and "eval_strategy" not in values:
        values |= {"eval_strategy": "steps", "eval_steps": values.get("eval_steps", 0.25)}
    if values.get("load_best_model_at_end") and values.get("eval_strategy"):  # save at every evaluation
        values = {"save_strategy": values["eval_strategy"], "save_steps": values.get("eval_steps", 500)} | values
    if str(values.get("resume_from_checkpoint")).lower() in ("true", "false"):
        values["resume_from_checkpoint"] = str(values["resume_from_checkpoint"]).lower() == "true" or None
    if named_components(values.get("components")):
        values.setdefault("use_peft", True)
    values["task_options"] = read_mapping("task_options", values.get("task_options"))
    values["architecture_config"] = read_mapping("architecture_config", values.get("architecture_config"))
    values["columns"] = read_columns(
        values.get("columns"), values.pop("dataset_text_field", "text"), values.get("prompt_pattern")
    )
    _check_ranges(values)
    try:
        data, model, args = (
            cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values}) for cls in classes
        )
    except (ValueError, TypeError) as error:
        raise MorphError(str(error)) from error
    except ImportError as error:  # DeepSpeed, for example
        raise MorphError(f"A setting needs a package that is not installed: {error}") from error
    _check_trackers(args.report_to)
    _check_schedule(args)
    stage = Stage(METHODS[method].under(args), data, model, args, given)
    for feature in stage_features(stage):
        feature.read_options()
    return stage


def check_not_blank(key: str, value: Json, may_be_null: bool) -> None:
    """YAML reads `key:` with nothing after it as null."""
    is_blank = value is None and not may_be_null or value == "" and key == "output_dir"
    if is_blank or isinstance(value, list) and None in value:
        raise MorphError(f"`{key}` has a blank value. Give it one, or remove the line to get the default.")


def _check_trackers(names: list[str]) -> None:
    """Check `report_to` now: the trainer does so only after the weights have loaded."""
    for name in names:
        if not isinstance(name, str) or name not in INTEGRATION_TO_CALLBACK:
            raise unknown("`report_to` tracker", str(name), [*INTEGRATION_TO_CALLBACK, "none"])
        is_built_in = INTEGRATION_TO_CALLBACK[name].__module__.startswith("transformers.integrations")
        if is_built_in and name not in get_available_reporting_integrations():
            raise MorphError(f"`report_to` asks for {name}, which is not installed. Install it, or remove `report_to`.")


def _check_schedule(args: TrainingArguments) -> None:
    """Build the LR scheduler on a dummy optimizer: the trainer does so only after the weights have loaded."""
    if args.lr_scheduler_kwargs or args.lr_scheduler_type != "linear":
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate or 1.0)
        try:
            get_scheduler(args.lr_scheduler_type, optimizer, 0, 1000, args.lr_scheduler_kwargs)
        except (ValueError, TypeError) as error:
            raise MorphError(f"`lr_scheduler_kwargs` do not suit the `lr_scheduler_type`: {error}") from error


def _check_ranges(values: JsonDict) -> None:
    """Runs before the configs are built: `GRPOConfig` divides by some of these, and others fail only in training."""
    ranges = dict.fromkeys(_POSITIVE, (1.0, math.inf, "at least 1"))
    ranges |= dict.fromkeys(_NON_NEGATIVE, (0, math.inf, "a number from 0"))
    ranges |= dict.fromkeys(("lora_dropout", "adam_beta1", "adam_beta2"), (0, 1, "from 0 to below 1"))
    ranges["seed"] = (0, 2**32, "from 0 to below 2**32")
    if values.get("max_steps") == 0:
        raise MorphError("`max_steps: 0` would train nothing. Give at least 1, or remove it to train by epochs.")
    if (values.get("max_steps") or 0) < 1:  # else the epochs are not read
        ranges["num_train_epochs"] = (math.ulp(0), math.inf, "above 0")
    for name, (low, high, allowed) in ranges.items():
        if isinstance(value := values.get(name), int | float) and not low <= value < high:
            raise MorphError(f"`{name}` must be {allowed}, not {value}.")


def _typed(action: argparse.Action, value: Json) -> Json:
    """Convert and check a YAML value as the flag of the same name would."""
    if value is None or isinstance(value, dict) and action.type is str and action.dest.endswith(_MAPPINGS):
        return value
    if action.nargs == "+":
        return [_scalar(action, item) for item in (value if isinstance(value, list) else [value])]
    return _scalar(action, value)


def _scalar(action: argparse.Action, value: Json) -> Json:
    choices = [getattr(choice, "value", choice) for choice in action.choices or ()]
    if value is False and "no" in choices:
        return "no"  # YAML reads it as false
    if action.type is str and not choices and isinstance(value, bool):
        return value  # an option that is text or a switch, such as `resume_from_checkpoint`
    try:
        if isinstance(value, dict | list):
            if action.dest in ("report_to", "fsdp", "debug", "optim_target_modules"):
                return value
            raise ValueError
        converted = action.type(str(value)) if callable(action.type) else value
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        kinds: dict[object, str] = {int: "a whole number", float: "a number", str: "one piece of text"}
        raise MorphError(
            f"`{action.dest}` takes {kinds.get(action.type, 'true or false')}, not {value!r:.80}."
        ) from error
    if choices and getattr(converted, "value", converted) not in choices:
        raise unknown(action.dest, str(converted), map(str, choices))
    return converted
