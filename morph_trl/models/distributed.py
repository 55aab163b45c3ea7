"""Checks of a distributed launch: how many processes there are, and whether the model is sharded over them.

Accelerate silently runs some launches as something else, and some options cannot work on shards. Both are refused.
"""

import os
import re
from collections.abc import Sized
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import config as datasets_config
from transformers import PreTrainedModel, TrainingArguments

from morph_trl.feature import Rows
from morph_trl.models.architectures import architecture
from morph_trl.models.hardware import describe_device, pick_device, unused_gpu
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger

FSDP, ZERO_2, ZERO_3 = "FSDP", "ZeRO-2", "ZeRO-3"
WITHOUT_FSDP = ("cpu", "mps")  # the devices on which accelerate drops its FSDP settings
_DDP = "accelerate_configs/ddp.yaml"
_BITSANDBYTES = re.compile(r"(paged_|lion_|ademamix|adamw_bnb|rmsprop_bnb).*|adamw_8bit")
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")

# option, as its error names it: (the sharding strategies that it cannot work under, why)
UNSHARDABLE: dict[str, tuple[tuple[str, ...], str]] = {
    "Training components": (
        (FSDP, ZERO_2, ZERO_3),
        "a batch decides which of their weights are used, and sharded processes must use the same ones in one order",
    ),
    "Latent training": (
        (FSDP, ZERO_2, ZERO_3),
        "it encodes its targets before the model is set up, and keeps its loop outside the sharded checkpoints",
    ),
    "Muon": ((FSDP, ZERO_2, ZERO_3), "it needs whole matrices, and the optimizer gets pieces of them"),
    "An `optim` of bitsandbytes": ((FSDP,), "its kernels do not take FSDP2's sharded tensors"),
    "Pruning": ((ZERO_3,), "it reads the routers' weights between steps, when no process holds them"),
    "Generating in an evaluation": (
        (FSDP, ZERO_3),
        "each process would decode for as long as its own rows take, and they must all gather the weights together",
    ),
    "Loading in 4 or 8 bits": ((ZERO_3,), "Transformers cannot put a model on one device while it shards it"),
    "The reward `verifier`": ((ZERO_3,), "its model would be sharded as it loads, and nothing would gather it"),
    "Starting from an `architecture`": ((ZERO_3,), "the new model would be saved before its weights are gathered"),
    "`teacher_top_logits`": ((FSDP, ZERO_3), "its loss runs the student's layers outside the sharded forward pass"),
    "Adding tokens": ((ZERO_3,), "their embeddings start from the mean of the others, which no process holds"),
}


def sharding(args: TrainingArguments) -> str | None:
    """The sharding strategy of `args`, if any. ZeRO's stages 0 to 2 all keep whole weights, and count as ZeRO-2."""
    if (plugin := getattr(args, "deepspeed_plugin", None)) is not None:
        return ZERO_3 if plugin.zero_stage == 3 else ZERO_2
    return FSDP if getattr(args, "fsdp", None) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" else None


def device_map(args: TrainingArguments) -> dict[str, torch.device] | None:
    """Load straight onto this process's device, so that the host never holds the model. Sharding places it itself."""
    return None if sharding(args) or getattr(args, "parallelism_config", None) else {"": args.device}


def cannot_shard(args: TrainingArguments, option: str) -> str | None:
    """Why `option`, a key of `UNSHARDABLE`, cannot work under `args`; or None if it can."""
    kinds, reason = UNSHARDABLE[option]
    return f"{option} does not work under {kind}: {reason}." if (kind := sharding(args)) in kinds else None


def check_shardable(args: TrainingArguments, option: str) -> None:
    if cause := cannot_shard(args, option):
        others = [name for name in (FSDP, ZERO_2) if name not in UNSHARDABLE[option][0]]
        raise MorphError(f"{cause} Leave it out, or launch with {' or '.join([_DDP, *others])}.")


def cannot_precompute(args: TrainingArguments, adapted: bool) -> str | None:
    """Why DPO cannot score its reference before training, or None if it can."""
    if sharding(args) == ZERO_3:  # each process hashes empty tensors, so two models would share their cached scores
        return "under ZeRO-3 the cache of scores cannot tell one model from another"
    if sharding(args) == FSDP and adapted:  # for all weights, TRL loads and shards a reference of its own
        return "under FSDP the adapter's base reaches its device only when training begins"
    if not is_shared(datasets_config.HF_DATASETS_CACHE):  # TRL's rank 0 writes the scores there for all ranks
        return "the machines do not share the cache of `datasets` (HF_DATASETS_CACHE)"
    return None


def is_shared(folder: str | Path) -> bool:
    """Whether every node sees what rank 0 writes in `folder`. All ranks must call this together."""
    if os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE"):
        return True
    path = Path(folder).absolute()
    nearest = next(parent for parent in (path, *path.parents) if parent.is_dir())
    writes = PartialState().is_main_process and os.access(nearest, os.W_OK)
    with NamedTemporaryFile(dir=nearest, prefix="_probe-") if writes else nullcontext() as probe:
        name = gather_object([probe and Path(probe.name).name])[0]
        return not name or all(gather_object([(nearest / name).exists()]))  # an unwritable folder has its own message


def join_processes() -> PartialState:
    """Start the process group for work without a trainer. The timeout is long, because ranks wait for generation."""
    check_started(pick_device())
    processes = PartialState(cpu=pick_device().type == "cpu", timeout=timedelta(days=1))
    _check_joined(processes.num_processes, processes.device)
    return processes


def check_launch(args: TrainingArguments) -> None:
    """Refuse a launch that a trainer with the config `args` would run as something else."""
    check_started(args.device)
    _check_joined(args.world_size, args.device)
    kind = sharding(args)
    if kind == FSDP and args.device.type in WITHOUT_FSDP:
        raise MorphError(
            f"FSDP needs GPUs: on the device {args.device.type}, accelerate would shard nothing. Launch with {_DDP}."
        )
    if _BITSANDBYTES.fullmatch(getattr(args.optim, "value", args.optim)) and _fsdp_version(args) == 2:
        check_shardable(args, "An `optim` of bitsandbytes")
    if not args.save_on_each_node and not is_shared(args.output_dir):
        raise MorphError(
            f"The machines do not share {args.output_dir}. Each process saves its own state into the checkpoints, and "
            "reads them back. Choose an `output_dir` on storage that all of them mount."
        )
    if kind and not _is_launched():
        raise MorphError(
            f"{kind} shards over the processes of a launcher, and this one has none. Start it with `accelerate launch "
            "--config_file FILE`, and a file of accelerate_configs/; or remove `fsdp` and `deepspeed`."
        )


def describe_launch(args: TrainingArguments, model: PreTrainedModel, rows: "Rows | None") -> None:
    """Log the device and the precision. With several ranks, also the global batch size and any repeated rows."""
    weights = str(model.dtype).removeprefix("torch.")
    precision = {"float16": "fp16", "bfloat16": "bf16"}.get(weights, "fp32")
    if args.bf16 or args.fp16:
        precision = f"{'fp16' if args.fp16 else 'bf16'} mixed precision"
    weights = next((f"{n}-bit" for n in (4, 8) if getattr(model, f"is_loaded_in_{n}bit", False)), weights)
    logger.info(f"Training on {describe_device(args.device)} in {precision}, with {weights} weights.")
    if reason := unused_gpu():
        logger.warning(reason)
    if (args.fp16 or model.dtype == torch.float16) and not architecture(model.config).fp16_safe:
        logger.warning(
            f"{model.config.model_type} models overflow in fp16. If the loss is not finite, load the model in float32 "
            "and turn `fp16` off."
        )
    if args.world_size == 1:
        return
    batch = args.train_batch_size * (1 if args.accelerator_config.split_batches else args.world_size)
    logger.info(
        f"{args.world_size} processes on {args.device.type}, under {sharding(args) or 'DDP'}: "
        f"a step takes {batch * args.gradient_accumulation_steps:,} rows."
    )
    # The sampler of a trainer that generates makes whole batches only.
    fills = not args.dataloader_drop_last and not hasattr(args, "max_completion_length")
    if fills and isinstance(rows, Sized) and (repeated := -len(rows) % batch):
        logger.info(f"To fill its last batch in every process, each epoch repeats {repeated:,} of {len(rows):,} rows.")


def check_started(device: torch.device) -> None:
    """Refuse fewer processes than were asked for, and more than there are GPUs."""
    if _asked_for_several() and not any(name in os.environ for name in ("WORLD_SIZE", *_MPI_SIZES)):
        raise MorphError(
            "Several processes were asked for, and `accelerate launch` has started one, as it does under `--cpu`, "
            f"under MULTI_CPU, and without `--multi_gpu`. Launch with `--config_file {_DDP}`, also on a CPU."
        )
    here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type == "cuda" and here > (gpus := torch.cuda.device_count()):
        raise MorphError(
            f"{here} processes were started on this machine, and each needs a GPU of its own, of which it has {gpus}. "
            "Lower `--num_processes`."
        )


def _is_launched() -> bool:
    return "LOCAL_RANK" in os.environ


def _fsdp_version(args: TrainingArguments) -> int:
    return int((args.fsdp_plugin_args or {}).get("fsdp_version") or os.environ.get("FSDP_VERSION", "1"))


def _asked_for_several() -> bool:
    """Accelerate's single-process launcher leaves one trace of a larger `num_processes`: it sets MASTER_ADDR."""
    if "ACCELERATE_MIXED_PRECISION" in os.environ and "MASTER_ADDR" in os.environ:
        with suppress(psutil.Error):
            return "MASTER_ADDR" not in psutil.Process(os.getppid()).environ()
    return False


def _check_joined(joined: int, device: torch.device) -> None:
    if (started := int(os.environ.get("WORLD_SIZE", "1"))) > joined:
        raise MorphError(
            f"{started} processes were started, and on the device {device.type} each would work alone and write the "
            "same files. Start one, or set ACCELERATE_USE_CPU=true."
        )
