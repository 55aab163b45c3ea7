"""The general prompts that the package ships: some to measure drift on, and others to replay."""

from importlib.resources import files

import yaml

from morph_trl.utils.types import JsonDict, Row


def drift_prompts() -> list[Row]:
    return list(map(_row, _read()["drift"]))


def replay_prompts() -> list[Row]:
    parts = _read()["replay"]
    return [_row(pattern.format(topic)) for pattern in parts["patterns"] for topic in parts["topics"]]


def _read() -> JsonDict:
    return yaml.safe_load(files("morph_trl.data").joinpath("general_prompts.yaml").read_text("utf-8"))


def _row(text: str) -> Row:
    return {"prompt": [{"role": "user", "content": text}], "chat_template_kwargs": {"enable_thinking": False}}
