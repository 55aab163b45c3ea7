"""The options of a training stage. Each is a flag and a key of a recipe's YAML."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase, TrainingArguments
from trl import ModelConfig

from morph_trl.data.job import TABLE_TASKS
from morph_trl.feature import Components
from morph_trl.methods import Method
from morph_trl.stage.recipes import columns_in, read_mapping
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, JsonDict

if TYPE_CHECKING:
    from morph_trl.tasks import Task

SFT_ONLY = ("dropout", "balance_each_layer")


def _option(default: Json, summary: str) -> Json:
    return field(default=default, metadata={"help": summary})


@dataclass
class DataOptions:
    """The data, task and reward options. The first five have the names of TRL's `ScriptArguments`."""

    dataset_name: list[str] | None = _option(None, "Files, a folder or a Hub id. With a task: the task's data.")
    dataset_config: str | None = _option(None, "The configuration of a Hub dataset.")
    dataset_train_split: str = _option("train", "The split to train on.")
    dataset_test_split: str = _option("test", "The split to evaluate on under `eval_strategy`.")
    dataset_streaming: bool = _option(False, "Read the rows as they are needed. Needs `max_steps`.")
    columns: dict[str, str] | str | None = _option(None, "Our column names mapped to yours: '{prompt: en}'.")
    prompt_pattern: str | None = _option(None, "Build the prompt from columns: 'Classify: {text}'.")
    encoding: str | None = _option(None, "The encoding of text files, in place of the one detected.")
    skip_broken: bool = _option(False, "Leave broken rows out and count them.")
    max_rows: int | None = _option(None, "Train on a seeded sample of this many rows.")
    eval_fraction: float | None = _option(None, "Hold out this share of the prompts, and evaluate on it in training.")
    eval_data: list[str] | None = _option(None, "Evaluate on these files in training. With a task: its test data.")
    task: str | None = _option(
        None,
        "classification, extraction, arithmetic, constraints, digits, gsm8k, math, motion, multiplication, stories, "
        "tool_calls, translation, or module:name.",
    )
    task_options: JsonDict | str | None = _option(None, "The task's options: '{digits: 3}'.")
    reward_funcs: list[str] | None = _option(
        None, "GRPO's rewards: built-in names, `task`, `judge`, `verifier`, or module:name."
    )
    verifier: str | None = _option(None, "The saved model that the reward `verifier` asks. Default: the starting one.")
    judge_model: str | None = _option(None, "The chat model that the reward `judge` asks, or its name at `judge_url`.")
    judge_url: str | None = _option(None, "An OpenAI-compatible endpoint. Its key is read from JUDGE_API_KEY.")
    judge_rubric: str | None = _option(None, "What a good response is, in words, for the judge to score against.")
    tools: list[str] | None = _option(
        None, "The functions that GRPO's rollouts may call: calculator, module:name, none."
    )
    system_prompt: str | None = _option(None, "The system message of rows that have none. Saved in the template.")
    replay: float | None = _option(
        None, "SFT: add this share of rows with the starting model's answers to general prompts, so it forgets less."
    )
    pretrain: bool = _option(False, "SFT: train on every token of the task's training text, with no template.")


@dataclass
class ModelOptions(ModelConfig):
    """TRL's `ModelConfig` with three changed defaults, plus models from scratch, components and pruning."""

    dtype: str | None = field(
        default=None,
        metadata={
            "help": "Of the weights. Default: the device's precision under an adapter, else float32.",
            "choices": ["auto", "bfloat16", "float16", "float32"],
        },
    )
    lora_target_modules: list[str] | None = _option(None, "Default: all linear layers.")
    use_bnb_nested_quant: bool = _option(True, "Quantize the quantization constants too.")
    architecture: str | None = _option(None, "Start from random weights of this Transformers `model_type`.")
    architecture_config: JsonDict | str | None = _option(None, "Its sizes: '{hidden_size: 128, ...}'.")
    tokenizer: str | None = _option(None, "With `architecture`: take this model's tokenizer, and train none.")
    muon: bool = _option(False, "When all weights are trained: update the layers' matrices with Muon.")
    dropout: float = _option(0.0, "When SFT trains all weights: the rate of residual dropout.")
    balance_each_layer: bool = _option(False, "SFT: balance the experts within each layer, not over all layers pooled.")
    components: list[str] | None = _option(
        None, "MORPH components beside LoRA: names, `all`, `recommended`, or settings as in '{mod: {weight: 0.02}}'."
    )
    add_skills: list[str] | None = _option(
        None, "SFT of an adapter with a skill_module: learn these new skills, and leave the others exactly as they are."
    )
    prune_every: int = _option(0, "Mask the least salient experts every so many steps. 0 is off.")
    prune_keep: float = _option(0.75, "The share of the experts that `prune_every` leaves.")
    prune_criterion: str = _option("saliency", "What ranks them: saliency, contribution, frequency or random.")


@dataclass
class Stage:
    """One training run, as a recipe describes it.

    Args:
        args: The trainer's config.
        given: The options that the user set, as opposed to defaults.
        components: The configs of the components requested for a new adapter.
        defaults: The options that the task has set.
        pending: While a pipeline is checked, each option that names a model yet to be trained, and its tokenizer.
    """

    method: Method
    data: DataOptions
    model: ModelOptions
    args: TrainingArguments
    given: JsonDict
    components: Components = field(default_factory=dict)
    defaults: JsonDict = field(default_factory=dict)
    pending: dict[str, PreTrainedTokenizerBase] = field(default_factory=dict)

    def apply_defaults(self, defaults: JsonDict) -> None:
        """Set those of a task's options that the user has not. Its learning rate and LoRA settings are an adapter's."""
        for name, value in defaults.items():
            owner = self.model if name.startswith("lora_") else self.args
            for_adapter = name == "learning_rate" or owner is self.model
            overridden = name in self.given or name == "num_train_epochs" and self.args.max_steps > 0
            if not overridden and (self.model.use_peft or not for_adapter):
                setattr(owner, name, value)
                self.defaults[name] = value

    @property
    def rows_from_task(self) -> bool:
        """Whether the task supplies the rows. `dataset_name` is then its source, except that it may hold feedback."""
        return bool(self.data.task) and not (self.method.needs_bad_answers and self.data.dataset_name)

    @property
    def uses_tool_use(self) -> bool:
        """Whether `components` has `tool_use` by name. `all` does not count: it leaves the rows as they are written."""
        return "tool_use" in named_components(self.model.components)

    @property
    def declines_components(self) -> bool:
        """Whether the user gave `--components none`."""
        return "components" in self.given and not (self.components or self.uses_tool_use)

    @cached_property
    def task(self) -> "Task | None":
        """The stage's task. Cached, so that its source is read once."""
        data = self.data
        if not data.task:
            return None
        from morph_trl.tasks import get_task

        return get_task(data.task, **self.task_options)

    @property
    def task_options(self) -> JsonDict:
        """`task_options`, with the stage's own options that the task takes."""
        data, options = self.data, read_mapping("task_options", self.data.task_options)
        if not self.rows_from_task:
            return options
        if data.eval_data and "test_data" in options:
            raise MorphError("`eval_data` and the task option `test_data` both name the held-out rows. Keep one.")
        own = {"data": data.dataset_name, "test_data": data.eval_data}
        return options | {key: value for key, value in own.items() if value} | table_options(data.task, vars(data))


def table_options(task: str | None, settings: JsonDict) -> JsonDict:
    """The options for reading data that a classification or extraction task takes from a recipe's `settings`."""
    if task not in TABLE_TASKS:
        return {}
    found = {"columns": columns_in(settings), "config": settings.get("dataset_config")}
    found |= {name: settings.get(name) for name in ("encoding", "skip_broken")}
    return {name: value for name, value in found.items() if value}


def named_components(value: object) -> JsonDict:
    """Parse the option `components` into {name: settings or None}. `all` and `recommended` stay names."""
    named: JsonDict = {}
    for entry in [] if value in (None, False, "none", ["none"]) else value if isinstance(value, list) else [value]:
        if isinstance(entry, dict) or isinstance(entry, str) and ":" in entry:
            named |= read_mapping("components", entry)
        elif isinstance(entry, str):
            named.setdefault(entry)
        else:
            raise MorphError(
                f"`components` takes names, `all`, `recommended`, or '{{mod: {{weight: 0.02}}}}'; not {entry!r}."
            )
    return named
