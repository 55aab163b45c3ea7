"""A trainer's model and tokenizer before training: the chat template, added tokens and LoRA's target modules.

`init_kwargs` are the arguments of TRL's constructor by name, which these functions read and complete in place.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from datasets import Dataset
from peft import PeftConfig
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin, TrainingArguments, set_seed

from morph_trl.data.templates import apply_template, first_rows, wraps_prompts
from morph_trl.feature import Rows
from morph_trl.models.architectures import is_multimodal
from morph_trl.models.distributed import check_shardable, device_map, sharding
from morph_trl.models.loading import grew_vocabulary, load_tokenizer, load_weights, skeleton
from morph_trl.models.new_tokens import expose_head_bias, train_tokens, untrained_tokens
from morph_trl.models.precision import upcast_trainable
from morph_trl.models.quantization import keep_4bit_trainable, stored_quantization
from morph_trl.models.saved import adapter_base, adapter_config, base_config
from morph_trl.models.targets import check_head, exclude_unused, unmatched_names
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Kwargs


def adapter_of(init_kwargs: Kwargs) -> PeftConfig | None:
    """The config of the adapter to train, whether it is new or already on the model."""
    return init_kwargs.get("peft_config") or getattr(init_kwargs["model"], "active_peft_config", None)


def eval_datasets(init_kwargs: Kwargs) -> list[Rows]:
    held_out = init_kwargs.get("eval_dataset")
    return list(held_out.values()) if isinstance(held_out, dict) else [] if held_out is None else [held_out]


def map_datasets(init_kwargs: Kwargs, change: Callable[[Rows, str], Rows]) -> None:
    """Replace the training and evaluation datasets by `change(dataset, name)`."""
    for key in ("train", "eval"):
        if isinstance(data := init_kwargs.get(f"{key}_dataset"), dict):
            init_kwargs[f"{key}_dataset"] = {name: change(part, name) for name, part in data.items()}
        elif data is not None:
            init_kwargs[f"{key}_dataset"] = change(data, key)


def is_text_only(init_kwargs: Kwargs) -> bool:
    """Whether the run needs a tokenizer and no processor. A multimodal model that is given only text does."""
    if (processor := init_kwargs.get("processing_class")) is not None:
        return not isinstance(processor, ProcessorMixin)
    if not is_multimodal(model_config(init_kwargs)):
        return True
    if init_kwargs.get("train_dataset") is None or init_kwargs.get("tools") or init_kwargs.get("environment_factory"):
        return False  # a tool may return an image
    return all(
        {"image", "images"}.isdisjoint(row) and not _has_media(row)
        for row in first_rows(init_kwargs["train_dataset"], 8)
    )


def _has_media(value: object) -> bool:
    if isinstance(value, dict):
        return value.get("type") in ("image", "image_url", "video", "audio") or any(map(_has_media, value.values()))
    return isinstance(value, list) and any(map(_has_media, value))


def loading_options(args: TrainingArguments) -> Kwargs:
    """The `revision` and `trust_remote_code` with which TRL would load a model given by name."""
    options = getattr(args, "model_init_kwargs", None) or {}
    trust = options.get("trust_remote_code", getattr(args, "trust_remote_code", False))
    return {"revision": options.get("revision"), "trust_remote_code": trust}


def model_config(init_kwargs: Kwargs) -> PreTrainedConfig:
    if not isinstance(init_kwargs["model"], str):
        return init_kwargs["model"].config
    path, options = init_kwargs["model"], loading_options(init_kwargs["args"])
    try:
        return base_config(path, **options)
    except (OSError, ValueError):
        load_tokenizer(path, **options)  # raises a clearer error if there is no such model
        raise


def set_up_tokenizer(init_kwargs: Kwargs, source: str) -> None:
    """Put the template on the tokenizer before TRL wraps the model, so that an adapter can train its new tokens."""
    args, model = init_kwargs["args"], init_kwargs["model"]
    options = loading_options(args)
    if init_kwargs.get("processing_class") is None:
        init_kwargs["processing_class"] = load_tokenizer(source, **options)
    tokenizer, template = init_kwargs["processing_class"], getattr(args, "template", None)
    if getattr(args, "chat_template_path", None) is None:
        rows = first_rows(init_kwargs["train_dataset"])
        columns = ("prompt", "messages", "conversations", "chosen")
        turns = any(isinstance(row.get(column), list) for row in rows for column in columns)
        apply_template(tokenizer, template, turns or wraps_prompts(rows, tokenizer, template), rows)
    elif template not in (None, "auto"):
        raise MorphError("`template` and `chat_template_path` both choose the template. Give one of them.")

    config = model_config(init_kwargs)
    size = config.get_text_config().vocab_size
    tokens = untrained_tokens(tokenizer, source, size, _rows(init_kwargs), options["trust_remote_code"])
    if (
        len(tokenizer) > size
        and (checkpoint := resume_checkpoint(args))
        and grew_vocabulary(checkpoint, size, len(tokenizer))
    ):
        tokens = tokens or list(range(size, len(tokenizer)))  # earlier versions grew it for unused tokens too
    if tokens:
        check_shardable(args, "Adding tokens")
    load_here = tokens or is_multimodal(config) or stored_quantization(config)
    if isinstance(model, str) and (load_here or adapter_base(source, options["revision"])):
        set_seed(args.seed)
        options |= {"dtype": "float32", "quantization_config": init_kwargs.pop("quantization_config", None)}
        options |= {"device_map": device_map(args)} | (args.model_init_kwargs or {})
        model = init_kwargs["model"] = load_weights(source, tokenizer, trainable=True, **options)
        if init_kwargs.get("peft_config") or hasattr(model, "peft_config"):  # else TRL may load a reference with them
            args.model_init_kwargs = None  # used here; TRL would warn that they are ignored
    if tokens:
        init_kwargs["peft_config"] = train_tokens(model, tokenizer, tokens, init_kwargs.get("peft_config"))


def set_up_lora_targets(init_kwargs: Kwargs) -> None:
    """Keep a new adapter off the layers that text does not reach, and warn of targets that match no module."""
    if hasattr(init_kwargs["model"], "active_peft_config"):
        return check_head(init_kwargs["model"].active_peft_config)
    if (peft_config := init_kwargs.get("peft_config")) is None:
        return
    check_head(peft_config)
    model = None if isinstance(init_kwargs["model"], str) else init_kwargs["model"]
    # A checkpoint of an earlier version has those layers in its optimizer state.
    if not (checkpoint := resume_checkpoint(init_kwargs["args"])) or adapter_config(checkpoint).get("exclude_modules"):
        init_kwargs["peft_config"] = peft_config = exclude_unused(peft_config, model_config(init_kwargs), model)
    if model is None and not sharding(init_kwargs["args"]):
        model = skeleton(
            model_config(init_kwargs), trust_remote_code=loading_options(init_kwargs["args"])["trust_remote_code"]
        )
    # No error here: scripts often list the layers of several architectures.
    for error in unmatched_names(peft_config, model) if model is not None else ():
        logger.warning(f"{error} It is skipped.")


def prepare_for_training(model: PreTrainedModel, args: TrainingArguments, sharded: bool) -> None:
    """Call once TRL has wrapped `model`: fixes its dtypes, its 4-bit layers, its head's bias and its dropout."""
    if not sharded:  # FSDP and DeepSpeed keep fp32 copies of their own
        upcast_trainable(model)
    keep_4bit_trainable(model)
    expose_head_bias(model)
    if getattr(args, "disable_dropout", False):  # TRL's reaches only the `nn.Dropout` modules
        for module in model.modules():
            if isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = 0.0


def resume_checkpoint(args: TrainingArguments) -> str | None:
    checkpoint = args.resume_from_checkpoint
    return str(checkpoint) if isinstance(checkpoint, str | Path) and Path(checkpoint).is_dir() else None


def _rows(init_kwargs: Kwargs) -> Iterator[JsonDict]:
    """The rows of the training and evaluation data; of a stream, the first ones."""
    for dataset in (init_kwargs["train_dataset"], *eval_datasets(init_kwargs)):
        yield from dataset if isinstance(dataset, Dataset) else first_rows(dataset)
