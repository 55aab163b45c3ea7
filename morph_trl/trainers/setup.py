"""Builds a trainer's `RunSetup` from its arguments, and switches on the features that the run needs."""

from datasets import Dataset, IterableDataset

from morph_trl.data.attachments import without_decoding
from morph_trl.data.job import KEY as JOB_KEY
from morph_trl.data.templates import columns_of
from morph_trl.feature import RunSetup, detect
from morph_trl.methods import Method
from morph_trl.models.distributed import check_launch
from morph_trl.models.precision import settle_precision
from morph_trl.models.reference import match_reference_attention
from morph_trl.models.saved import saved_features
from morph_trl.models.setup import (
    adapter_of,
    eval_datasets,
    is_text_only,
    loading_options,
    model_config,
    set_up_lora_targets,
    set_up_tokenizer,
)
from morph_trl.trainers.cpu_precision import settle_cpu_precision
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs


def set_up_run(method: Method, init_kwargs: Kwargs, source: str, run: RunSetup | None) -> RunSetup:
    """Complete `init_kwargs` in place. `run` is a recipe's, whose features have checked it already."""
    args, config = init_kwargs["args"], model_config(init_kwargs)
    check_launch(args)
    settle_precision(args, config)
    if (text_only := is_text_only(init_kwargs)) and init_kwargs.get("train_dataset") is not None:
        init_kwargs["train_dataset"] = without_decoding(init_kwargs["train_dataset"])
        set_up_tokenizer(init_kwargs, source)
        set_up_lora_targets(init_kwargs)
        if method.uses_reference and adapter_of(init_kwargs) is None:
            match_reference_attention(init_kwargs["model"], args)

    model, adapter = init_kwargs["model"], adapter_of(init_kwargs)
    if run is None:
        run = RunSetup(method, args, config, init_kwargs.get("train_dataset"), eval_datasets(init_kwargs))
        run.components, run.new_adapter = getattr(adapter, "components", {}), bool(init_kwargs.get("peft_config"))
        run.components = dict(run.components) if run.new_adapter else run.components
        run.text_only, run.init_kwargs = text_only, init_kwargs
        _forget_job(init_kwargs.get("processing_class"))
    datasets = [rows for rows in (run.train, *run.held_out) if isinstance(rows, Dataset | IterableDataset)]
    names = detect(
        options=[name for name in ("tools", "environment_factory") if init_kwargs.get(name)]
        + ["components"] * hasattr(adapter, "components"),
        columns=[column for rows in datasets for column in columns_of(rows)],
        components=run.components,
        model=None if isinstance(model, str) else model,
    )
    # TRL loads a model given by name, and a separate reference, from their files.
    if isinstance(model, str) or (source and method.uses_reference and adapter is None):
        names += saved_features(source, loading_options(args)["revision"])
    reported = len(run.notes)
    run.add_features(names)
    for note in run.notes[reported:]:
        logger.warning(f"{note[0].upper()}{note[1:]}.")
    for feature in run.features.values():
        feature.configure(init_kwargs)
    settle_cpu_precision(init_kwargs, run, config)
    return run


def _forget_job(tokenizer: object) -> None:
    """A script builds its own prompts, so the labels, pattern and calibration of the starting model no longer hold."""
    if getattr(tokenizer, "init_kwargs", {}).pop(JOB_KEY, None):
        logger.info("The new model will not remember the starting model's task, columns or prompt pattern.")
