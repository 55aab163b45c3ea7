"""A stage's settings against the launch that it runs in, before any data or weights are read."""

import os
from typing import Any

from morph_trl.errors import MorphError
from morph_trl.modeling.launch import FSDP, ZERO_3, check_launch, check_shardable, sharding
from morph_trl.modeling.loading import adapter_base, saved_record
from morph_trl.pipeline.options import Stage


def check_scaling(stage: Stage) -> None:
    args, model = stage.args, stage.model
    check_launch(args)
    if not sharding(args):
        return
    source = model.model_name_or_path
    inherits_4bit = source and "load_in_4bit" not in stage.given and saved_record(source).get("four_bit")
    used = {
        "Training components": stage.components,
        "Latent training": stage.method == "latent",
        "Muon": model.muon,
        "Pruning": model.prune_every,
        "Loading in 4 or 8 bits": model.load_in_4bit or model.load_in_8bit or inherits_4bit,
        "The reward `verifier`": "verifier" in (stage.data.reward_funcs or ()),
        "Starting from an `architecture`": model.architecture,
    }
    for feature, is_used in used.items():
        if is_used:
            check_shardable(args, feature)
    _check_saving(args, adapted=bool(model.use_peft or source and adapter_base(source, model.model_revision)))


def _check_saving(args: Any, adapted: bool) -> None:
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
