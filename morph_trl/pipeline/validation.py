"""Checks of a training stage's options, against each other and against the launch. They read no data or weights."""

import os

from transformers import TrainingArguments

from morph_trl.data.job import TABLE_TASKS
from morph_trl.models.distributed import FSDP, ZERO_3, cannot_shard, check_launch, check_shardable, sharding
from morph_trl.models.saved import adapter_base, saved_record
from morph_trl.stage.hooks import stage_features
from morph_trl.stage.options import Stage
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import is_local

_SPLITTING = ("dataset_train_split", "dataset_test_split", "dataset_streaming")
_READING = ("dataset_config", "columns", "prompt_pattern", "encoding", "skip_broken")
_GENERATING = "Generating in an evaluation"
# Prefixes of the evaluation metrics that the trainers compute themselves. All others need generation.
_TRAINER_METRICS = ("loss", "mean_token_accuracy", "entropy", "reward", "margin", "logps/", "completions/", "kl")


def check_options(stage: Stage) -> None:
    """Refuse options that contradict each other, or that would have no effect."""
    data, args, method = stage.data, stage.args, stage.method
    evaluates = args.eval_strategy != "no"
    if data.task_options and not data.task:
        raise MorphError("`task_options` needs a `task`.")
    if data.pretrain and (not method.supervised or method.feature or not data.task):
        raise MorphError("`pretrain` is for SFT on a task. A file of plain `text` needs no option.")
    if data.reward_funcs and not method.uses_rewards:
        raise MorphError("`reward_funcs` is for GRPO.")
    if data.verifier and "verifier" not in (data.reward_funcs or ()):
        raise MorphError("`verifier` names the judge of GRPO's reward `verifier`. Add that to `reward_funcs`.")
    if "judge" in (data.reward_funcs or ()):
        if not all(isinstance(value, str) and value for value in (data.judge_model, data.judge_rubric)):
            raise MorphError("The reward `judge` needs a `judge_model` and a `judge_rubric`.")
    elif name := next(filter(stage.given.get, ("judge_model", "judge_url", "judge_rubric")), None):
        raise MorphError(f"`{name}` is for GRPO's reward `judge`. Add that to `reward_funcs`.")
    if not isinstance(data.system_prompt, str | None):
        raise MorphError("`system_prompt` takes text. Put it in quotes.")
    if data.system_prompt and getattr(args, "chat_template_path", None):
        raise MorphError(
            "`system_prompt` goes into the template, and `chat_template_path` replaces that. Give one of them."
        )
    unread = _SPLITTING if data.task in TABLE_TASKS else (*_SPLITTING, *_READING)
    if stage.rows_from_task and (name := next(filter(stage.given.get, unread), None)):
        raise MorphError(f"A task reads its data by itself, so `{name}` would have no effect. Remove it, or the task.")
    if data.eval_fraction is not None and not 0 < data.eval_fraction < 1:
        raise MorphError("`eval_fraction` must be above 0 and below 1.")
    if data.max_rows is not None and data.max_rows < 1:
        raise MorphError("`max_rows` must be at least 1.")
    if data.dataset_streaming and args.max_steps < 1:
        raise MorphError("A stream has no length: give `max_steps`.")
    if data.dataset_streaming and (data.eval_fraction or data.max_rows):
        raise MorphError("A stream cannot be sampled: remove `eval_fraction` and `max_rows`, or `dataset_streaming`.")
    if data.eval_data and (data.eval_fraction or data.pretrain or not evaluates):
        raise MorphError("`eval_data` has no effect with `eval_fraction`, `pretrain` or `eval_strategy: no`. Keep one.")
    has_no_split = stage.rows_from_task or not data.dataset_name or is_local(data.dataset_name)
    if evaluates and not (data.eval_fraction or data.eval_data) and has_no_split:
        raise MorphError(
            "Evaluating in training needs `eval_fraction`, `eval_data`, or a Hub dataset with a `dataset_test_split`."
        )
    if args.n_gpu > 1:
        raise MorphError(
            "Several GPUs are visible. Start with `accelerate launch`, or pick one with `CUDA_VISIBLE_DEVICES`."
        )
    if data.eval_fraction and not evaluates:
        raise MorphError("`eval_fraction` holds rows out for nothing when `eval_strategy` is 'no'.")
    if args.model_init_kwargs:
        raise MorphError(
            "`model_init_kwargs` is for Python scripts. Use `dtype`, `attn_implementation`, `model_revision`."
        )


def check_scaling(stage: Stage) -> None:
    """Refuse options that do not work under the launch's FSDP or DeepSpeed sharding."""
    args, model = stage.args, stage.model
    check_launch(args)
    if not sharding(args):
        return
    for feature in stage_features(stage):
        feature.check_launch()
    source, best = model.model_name_or_path, (args.metric_for_best_model or "loss").removeprefix("eval_")
    inherits_4bit = source and "load_in_4bit" not in stage.given and saved_record(source).get("four_bit")
    best_needs_generation = not best.startswith(_TRAINER_METRICS) or best == "reward" and not stage.method.uses_rewards
    used = {
        "Muon": model.muon,
        "Loading in 4 or 8 bits": model.load_in_4bit or model.load_in_8bit or inherits_4bit,
        "Starting from an `architecture`": model.architecture,
        _GENERATING: (stage.data.eval_fraction or stage.data.eval_data) and best_needs_generation,
    }
    for option in filter(used.get, used):
        check_shardable(args, option)
    _check_saving(args, adapted=bool(model.use_peft or source and adapter_base(source, model.model_revision)))


def generates_in_training(stage: Stage) -> bool:
    """Whether evaluation during training can generate under this launch. Warns if it cannot."""
    if cause := cannot_shard(stage.args, _GENERATING):
        logger.warning(
            f"{cause} The held-out rows get the trainer's own metrics only. Run `morph-trl eval` afterwards."
        )
    return cause is None


def _check_saving(args: TrainingArguments, adapted: bool) -> None:
    """Under these settings Transformers trains to the end, and then saves no model."""
    if sharding(args) == FSDP:
        kind = (args.fsdp_plugin_args or {}).get("state_dict_type") or os.environ.get("FSDP_STATE_DICT_TYPE")
        if kind != "FULL_STATE_DICT":
            raise MorphError(
                "With these FSDP settings the trained model would not be saved. Set `fsdp_state_dict_type: "
                "FULL_STATE_DICT`, as accelerate_configs/fsdp2.yaml does."
            )
    gathers = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
    if sharding(args) == ZERO_3 and not adapted and not args.deepspeed_plugin.get_value(gathers):
        raise MorphError(
            "With these ZeRO-3 settings only shards would be saved, and no model. Set `zero3_save_16bit_model: true`, "
            f"as accelerate_configs/zero3.yaml does, or `{gathers}` in DeepSpeed's own file."
        )
