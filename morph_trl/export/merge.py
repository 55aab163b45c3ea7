"""Export to a folder that stock Transformers opens: the adapter is merged, and masked experts are removed."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from morph_trl.data.templates import stop_at_end_of_turn
from morph_trl.feature import Components
from morph_trl.models import loading
from morph_trl.models.architectures import is_multimodal
from morph_trl.models.base_digest import save_digest, weights_digest
from morph_trl.models.common import inference
from morph_trl.models.hardware import model_precision, pick_device
from morph_trl.models.hooks import features_named
from morph_trl.models.quantization import (
    four_bit_record,
    load_quantized,
    saved_quantization,
    stored_quantization,
    unmergeable_quantization,
)
from morph_trl.models.record import write_record
from morph_trl.models.saved import (
    absolute_name,
    adapter_base,
    adapter_config,
    base_config,
    base_of,
    base_revision,
    find_file,
    saved_components,
    saved_record,
    saved_template,
)
from morph_trl.models.upcast import in_fp32
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.files import write_folder
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict, Model, Tokenizer

DTYPES = ("float32", "bfloat16", "float16")
_MTP_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".onnx", ".bin", ".pt", ".pth", ".zip", ".tar", ".gz")
# What a merged model is compared with its adapter on.
PROBE = (
    "The ferry left at seven, and by noon the island was a thin line behind us. Nobody had thought to bring a map.\n"
    "Question: A baker has 48 rolls and sells 19. How many are left? Answer: 48 - 19 = 29, so 29 rolls are left.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


@dataclass(frozen=True)
class Saved:
    """A saved model or adapter, opened without loading its weights."""

    path: str
    tokenizer: Tokenizer
    config: PreTrainedConfig
    adapter: JsonDict | None  # the content of adapter_config.json
    dtype: torch.dtype
    trust_remote_code: bool

    @classmethod
    def at(cls, path: str, dtype: str | None = None, trust_remote_code: bool = False) -> "Saved":
        """Weights keep the precision that they are stored in. An adapter gets the one that `load_model` runs it in."""
        check_dtype(dtype)
        path = os.path.expanduser(path)
        tokenizer, base = loading.load_tokenizer(path, trust_remote_code=trust_remote_code), adapter_base(path)
        config = base_config(path, trust_remote_code=trust_remote_code)
        adapter = adapter_config(path) if base else None
        if adapter and adapter.get("num_virtual_tokens"):
            raise MorphError(f"{path} is a learned prompt, not a change of weights. Give its base model, {base}.")
        default = model_precision(pick_device(), config) if base else config.dtype or torch.float32
        precision = getattr(torch, dtype) if dtype in DTYPES else default
        return cls(path, tokenizer, config, adapter, precision, trust_remote_code)

    @property
    def base(self) -> str | None:
        """The base model, if this is an adapter."""
        return self.adapter["base_model_name_or_path"] if self.adapter else None

    @cached_property
    def components(self) -> Components:
        return saved_components(self.path)

    def load(self) -> Model:
        return loading.load_model(self.path, dtype=self.dtype, trust_remote_code=self.trust_remote_code)[0]

    def check_mergeable(self, drop_components: bool = False) -> None:
        for feature in features_named():
            feature.check_mergeable(self.path, drop_components)
        if method := unmergeable_quantization(self.config):
            raise MorphError(
                f"The weights of {self.config.name_or_path} are stored quantised, by {method}, which cannot be "
                "dequantised. Start from 16-bit weights, or serve the model as it is."
            )


def check_dtype(dtype: object) -> None:
    if dtype not in (None, "auto", *DTYPES):
        raise unknown("dtype", str(dtype), ("auto", *DTYPES))


def export(source: str, folder: Path, dtype: str | None = None, trust_remote_code: bool = False) -> JsonDict:
    """Write `source` into `folder` as a plain Transformers model, and return flat facts about it."""
    check_folder(folder := Path(folder).expanduser())
    saved = Saved.at(source, dtype, trust_remote_code)
    saved.check_mergeable()
    model, facts = load_merged(saved)
    return write_model(model, saved, folder, "export", facts)


def load_merged(saved: Saved, before_merging: Callable[[Model], None] | None = None) -> tuple[Model, JsonDict]:
    """Merge the LoRA weights, and measure how far that moves the logits. Expert masks stay on.

    Components are off on both sides of the comparison. `before_merging` is called with the model as it was saved.
    """
    if saved.base is None:
        quantized = stored_quantization(saved.config)
        return _dequantised(saved, loading.model_class(saved.config)) if quantized else saved.load(), {}
    model = saved.load()
    four_bit = getattr(model, "is_loaded_in_4bit", False)
    if before_merging:
        before_merging(model)
    with ExitStack() as stack:
        for feature in features_named():
            stack.enter_context(feature.mergeable_part(model))
        before = _probe(model, saved.tokenizer)
    if four_bit or getattr(model, "is_loaded_in_8bit", False):
        # The adapter has learned to fit the rounded weights, so those are merged into, and not the originals.
        model_class = type(model.get_base_model())
        del model
        model = loading.load_adapter(_dequantised(saved, model_class), saved.path, saved.tokenizer)
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    adapted = [layer for layer in embeddings if isinstance(layer, LoraLayer)]
    if getattr(model.config, "tie_word_embeddings", False) and adapted:
        # The two share a weight, and a change that is merged into one must not reach the other.
        adapted[0].get_base_layer().weight = torch.nn.Parameter(adapted[0].weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    for feature in features_named():
        feature.before_merge(model)
    model = model.merge_and_unload()
    after = _probe(model, saved.tokenizer)
    divergence = torch.nn.functional.kl_div(
        after.log_softmax(-1), before.log_softmax(-1), reduction="batchmean", log_target=True
    )
    return model, {
        "from_4bit": four_bit,
        "compared_tokens": len(before),
        "max_logit_difference": (after - before).abs().max().item(),
        "mean_kl": max(divergence.item(), 0.0),
        "top1_agreement": (after.argmax(-1) == before.argmax(-1)).float().mean().item(),
    }


def _dequantised(saved: Saved, model_class: type) -> PreTrainedModel:
    """The base of an adapter, or a whole model, with its quantised weights turned back into floats."""
    path, revision = saved.base or saved.path, base_revision(saved.path) if saved.base else None
    options = {"dtype": saved.dtype, "revision": revision, "trust_remote_code": saved.trust_remote_code}
    if saved.base:
        options["quantization_config"] = saved_quantization(saved.path, saved.dtype)
    with loading.explained_weights(path):
        model = load_quantized(model_class, path, saved.config, True, device_map={"": pick_device()}, **options)
    if stored_quantization(model.config):  # by bitsandbytes; the other formats are dequantised as they load
        model = model.dequantize(saved.dtype)
    for feature in features_named():
        feature.restore(model, path, revision)
    if saved.tokenizer.chat_template:
        stop_at_end_of_turn(model, saved.tokenizer)
    return model


def _probe(model: Model, tokenizer: Tokenizer) -> Tensor:
    limit = getattr(model.config, "max_position_embeddings", None)
    input_ids = torch.tensor([tokenizer.encode(PROBE)[:limit]], device=model.device)
    with inference(model), in_fp32(model):
        logits = model(input_ids=input_ids, use_cache=False).logits[0].float().cpu()  # [tokens, vocabulary]
    if not logits.isfinite().all():
        raise MorphError("The model's logits are not finite. If it has not diverged, set `dtype` to float32.")
    return logits


def write_model(
    model: Model,
    saved: Saved,
    folder: Path,
    method: str,
    facts: JsonDict,
    weights: dict[str, Tensor] | None = None,
    **more: Json,
) -> JsonDict:
    """Save `model`, which came from `saved`, without its masked experts. Returns `facts`, with counts and sizes.

    `weights` are saved in place of the model's own, under the names that they have. `more` goes into the run record.
    """
    adapted = hasattr(model, "peft_config")
    for feature in features_named():
        results, recorded = feature.before_export(model)
        facts, more = results | facts, recorded | more
    base, quantization = saved.base, saved_quantization(saved.path, saved.dtype)
    _drop_mtp_layers(model)
    with write_folder(folder, last=("config.json", "adapter_config.json")) as draft:
        check_folder(folder)  # again, under the lock: another export may have finished since this one began
        model.save_pretrained(draft, **{"state_dict": weights, "save_original_format": False} if weights else {})
        saved.tokenizer.save_pretrained(draft)
        if adapted and base:
            save_digest(draft, weights_digest(base))
        elif is_multimodal(model.config):
            _copy_processor(saved, draft)
        before = weight_bytes(saved.path) if adapted or not base else weight_bytes(base, base_revision(saved.path))
        facts = facts | {"bytes_before": before, "bytes_after": weight_bytes(str(draft))}
        if not adapted:
            facts["dtype"] = str(saved.dtype).removeprefix("torch.")
        record = {
            "method": method,
            "started_from": saved.path,
            "base_model": base_of(saved.path) or absolute_name(saved.path),
            "base_revision": base_revision(saved.path),
            "four_bit": four_bit_record(quantization) if adapted else None,
            "template": saved_template(saved.path),
            **{key: value for key, value in saved_record(saved.path).items() if key in ("announced_skills", "holdout")},
            **({"dropped_components": list(saved.components)} if saved.components and not adapted else {}),
            "resolved_settings": {"dtype": str(saved.dtype).removeprefix("torch.")},
            "data_fingerprint": saved_record(saved.path).get("data_fingerprint"),
            "results": facts,
            "measured": [
                row | ({"model": f"before {method}"} if row["model"] == "this model" else {})
                for row in saved_record(saved.path).get("measured", ())
            ],
        }
        write_record(draft, record | more)
    return facts


def _copy_processor(saved: Saved, folder: Path) -> None:
    """A server opens a multimodal checkpoint's processor even for text. Training saves the tokenizer alone."""
    base, revision = base_of(saved.path) or saved.path, base_revision(saved.path)
    for name in _PROCESSOR_FILES:
        if file := find_file(saved.path, name) or find_file(base, name, revision):
            shutil.copyfile(file, folder / name)


def _drop_mtp_layers(model: Model) -> None:
    """Transformers does not load multi-token prediction layers. llama.cpp and vLLM look for all that a config names."""
    for config in (model.config, model.config.get_text_config()):
        for key in _MTP_COUNTS:
            if getattr(config, key, None) and not any("mtp" in name for name in model.state_dict()):
                setattr(config, key, 0)
                logger.info(f"The multi-token prediction layers are not exported, so `{key}` is 0.")


def weight_bytes(path: str, revision: str | None = None) -> int:
    """The size on disk of the weights in a folder, or of a Hub model that has been downloaded."""
    name = "adapter_config.json" if adapter_base(path, revision) else "config.json"
    folder = Path(cached_file(path, name, revision=revision)).parent
    files = list(folder.glob("*.safetensors")) or folder.glob("*model*.bin")
    return sum(file.stat().st_size for file in files)


def check_folder(folder: Path) -> None:
    """Refuse an output folder that is not writable or not empty. Entries that start with `_` are a pipeline's."""
    check_writable(folder)
    if folder.suffix.lower() in _FILE_SUFFIXES and not folder.is_dir():
        raise MorphError(
            f"{folder} is named like a file, but a model is written as a folder. Give a folder's name. "
            "For one file, run `morph-trl export --format gguf`."
        )
    if folder.is_dir() and any(not file.name.startswith("_") for file in folder.iterdir()):
        raise MorphError(f"{folder} already holds files. Nothing was changed. Choose a new or empty folder.")


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise MorphError(f"Cannot write {folder}: {existing} is not a writable folder. Choose another place.")
