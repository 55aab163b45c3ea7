"""The options that decide a row's tokens, and the columns that each dataset type needs."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from morph_trl.data.attachments import Placement
from morph_trl.methods import METHODS, DatasetType, Method, get_method
from morph_trl.utils.errors import MorphError, unknown

SAMPLE_ROWS = 64  # a dataset's form is inferred from this many first rows
TEMPLATE_NAMES = ("auto", "none", "model", "chatml", "user_assistant", "qa", "translation")
_REQUIRED_COLUMNS = {
    DatasetType.SUPERVISED: "`messages`, `prompt` and `completion`, or `{text}`",
    DatasetType.PREFERENCE: "`chosen` and `rejected`, usually with a `prompt`",
    DatasetType.PROMPT_ONLY: "a `prompt`",
    DatasetType.UNPAIRED: "a `label` beside `messages`, or beside `prompt` and `completion`; or pairs",
}
# The first method of each dataset type: it names that type in messages, and is the default for such data.
DEFAULT_METHODS = {type_: next(m for m in METHODS.values() if m.dataset_type is type_) for type_ in _REQUIRED_COLUMNS}
SFT = DEFAULT_METHODS[DatasetType.SUPERVISED]


@dataclass(frozen=True)
class Settings:
    """The options that decide a row's tokens. Those that TRL has too keep its names and defaults.

    Args:
        template: "auto", "none", "model", "chatml", "user_assistant", "qa" or "translation".
        max_length: The most tokens kept of a row. None turns truncation off.
        truncation_mode: "keep_start" or "keep_end".
        dataset_text_field: The column of plain text.
        completion_only_loss: False trains on the prompts too.
        num_proc: The number of processes that tokenize. None chooses it from the cores and the dataset's size.
        skip_broken: Drop and count rows that cannot be prepared, instead of raising.
        carried: Columns to copy to the tokenized rows.
        keep_wrong: Keep answers labelled as bad. The caller must mask their labels.
        media: The media columns that the model sees.
    """

    template: str | None = None
    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    dataset_text_field: str = "text"
    completion_only_loss: bool | None = None
    num_proc: int | None = None
    skip_broken: bool = False
    carried: tuple[str, ...] = ()
    keep_wrong: bool = False
    media: tuple[Placement, ...] = ()

    def __post_init__(self) -> None:
        check_template_name(self.template)
        if self.truncation_mode not in ("keep_start", "keep_end"):
            raise unknown("truncation_mode", self.truncation_mode, ("keep_start", "keep_end"))
        if self.max_length is not None and self.max_length < 1:
            raise MorphError(f"max_length must be positive, but is {self.max_length}.")

    @property
    def window(self) -> slice:
        """The slice of a sequence that truncation keeps."""
        limit = self.max_length
        return slice(-limit, None) if limit and self.truncation_mode == "keep_end" else slice(limit)


def check_template_name(name: str | None) -> None:
    """Raise MorphError for an unknown template name."""
    if name is not None and name not in TEMPLATE_NAMES:
        raise unknown("template", name, TEMPLATE_NAMES)


def data_method(method: Method | str) -> Method:
    """The record of a method given by record or name. A feature's method prepares its rows as the default one does."""
    method = get_method(method) if isinstance(method, str) else method
    return DEFAULT_METHODS[method.dataset_type] if method.feature else method


def default_method(kind: str | None) -> Method:
    """The method that trains on a dataset of this `kind_of`."""
    types = {"preference": DatasetType.PREFERENCE, "prompt": DatasetType.PROMPT_ONLY}
    return DEFAULT_METHODS[types.get(kind or "", DatasetType.SUPERVISED)]


def kind_of(column_names: Iterable[str] | None) -> str | None:
    """TRL's dataset type for these columns, or None.

    One of "preference", "unpaired" (prompt, completion and label), "prompt_completion", "messages", "prompt" and
    "text". Conversations and texts keep their type when they have a label.
    """
    columns = set(column_names or ())
    if {"chosen", "rejected"} <= columns:
        return "preference"
    if {"prompt", "completion"} <= columns:
        return "unpaired" if "label" in columns else "prompt_completion"
    return next((name for name in ("messages", "prompt", "text") if name in columns), None)


def form_of(columns: Collection[str], method: Method | str, text_field: str = "text") -> str:
    """Which of these columns `method` trains on.

    Returns "tokens", "prompt_completion", "messages" or "text" for data with answers, else "preference" or "prompt".
    """
    method, names = data_method(method), set(columns)
    pair, text_chosen = {"chosen", "rejected"} <= names, text_field != "text" and text_field in names
    forms = {
        DatasetType.SUPERVISED: {
            "tokens": "input_ids" in names,
            "prompt_completion": {"prompt", "completion"} <= names and not text_chosen,
            "messages": ("messages" in names or "conversations" in names and not pair) and not text_chosen,
            "text": text_field in names,
        },
        DatasetType.PREFERENCE: {"preference": pair},
        DatasetType.PROMPT_ONLY: {"prompt": "prompt" in names},
        DatasetType.UNPAIRED: {
            "prompt_completion": {"prompt", "completion", "label"} <= names,
            "messages": {"messages", "label"} <= names,
        },
    }
    for form, fits in forms[method.dataset_type].items():
        if fits:
            return form
    others = [DEFAULT_METHODS[type_].name for type_, found in forms.items() if any(found.values())]
    fix = f"This data suits {' or '.join(others)}." if others else "Map its columns with `columns`."
    needs = _REQUIRED_COLUMNS[method.dataset_type].format(text=text_field)
    raise MorphError(f"{method.name.upper()} needs {needs}, but the columns are: {', '.join(columns)}. {fix}")
