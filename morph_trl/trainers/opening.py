"""Reading a trainer's arguments before TRL does: the model's config, the tokenizer and its template."""

from typing import Any

from transformers import AutoConfig, ProcessorMixin, set_seed

from morph_trl.data.templates import apply_template, first_rows, wraps
from morph_trl.errors import MorphError
from morph_trl.modeling.launch import check_shardable
from morph_trl.modeling.loading import adapter_base, load_tokenizer, load_weights
from morph_trl.modeling.new_tokens import train_tokens, untrained_tokens


def is_text_only(given: dict[str, Any]) -> bool:
    if (processor := given.get("processing_class")) is not None:
        return not isinstance(processor, ProcessorMixin)
    return not hasattr(model_config(given), "vision_config")


def loading_options(args: Any) -> dict[str, Any]:
    options = getattr(args, "model_init_kwargs", None) or {}
    trust = options.get("trust_remote_code", getattr(args, "trust_remote_code", False))
    return {"revision": options.get("revision"), "trust_remote_code": trust}


def model_config(given: dict[str, Any]) -> Any:
    if not isinstance(given["model"], str):
        return given["model"].config
    path, options = given["model"], loading_options(given["args"])
    base = adapter_base(path, options["revision"])
    try:
        return AutoConfig.from_pretrained(base or path, **options | ({"revision": None} if base else {}))
    except (OSError, ValueError):
        load_tokenizer(path, **options)  # says plainly when there is no such model
        raise


def settle_template(given: dict[str, Any], source: str) -> None:
    """Put the template on the tokenizer before TRL wraps the model, so that an adapter can train its new tokens."""
    args, model = given["args"], given["model"]
    options = loading_options(args)
    if given.get("processing_class") is None:
        given["processing_class"] = load_tokenizer(source, **options)
    tokenizer, template = given["processing_class"], getattr(args, "template", None)
    if getattr(args, "chat_template_path", None) is None:
        rows = first_rows(given["train_dataset"])
        columns = ("prompt", "messages", "conversations", "chosen")
        turns = any(isinstance(row.get(column), list) for row in rows for column in columns)
        apply_template(tokenizer, template, turns or wraps(rows, tokenizer, template), rows)
    elif template not in (None, "auto"):
        raise MorphError("`template` and `chat_template_path` both choose the template. Give one of them.")

    named = isinstance(model, str)
    size = model_config(given).get_text_config().vocab_size
    tokens = untrained_tokens(tokenizer, source, size, options["trust_remote_code"])
    if tokens:
        check_shardable(args, "Adding tokens")
    if named and (tokens or adapter_base(source, options["revision"])):
        set_seed(args.seed)
        options |= {"dtype": "float32", "quantization_config": given.pop("quantization_config", None)}
        options |= args.model_init_kwargs or {}
        model = given["model"] = load_weights(source, tokenizer, trainable=True, **options)
        if given.get("peft_config") or hasattr(model, "peft_config"):  # else TRL may load a reference with them
            args.model_init_kwargs = None  # used here; TRL would warn that they are ignored
    if tokens:
        given["peft_config"] = train_tokens(model, tokenizer, tokens, given.get("peft_config"))
