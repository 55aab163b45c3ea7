"""The requests of OpenAI's protocol that the server takes. Any other parameter is refused, and not ignored."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from morph_trl.utils.types import Json, JsonDict

MAX_CHOICES = 16  # of one request


class RequestError(Exception):
    """An answer other than 200."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> JsonDict:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, data: Json) -> Json:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(_Body):
    """What both endpoints take. `top_k`, `min_p` and `skill` are additions to the protocol."""

    model: str = ""  # there is only one, so any name gets it
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: Literal[False] = False
    skill: str | None = None
    # These describe the caller, and ask for nothing.
    user: str = ""
    metadata: dict[str, str] = {}
    store: Literal[False] = False

    @property
    def stop_texts(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class CompletionRequest(Request):
    prompt: str | Annotated[list[str], Field(min_length=1)]
    max_tokens: int | None = Field(16, ge=1)
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class ChatMessage(BaseModel):
    """Clients send an answer back with keys of their own, which mean nothing to a model."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[JsonDict] | None = None
    name: str | None = None
    tool_calls: list[JsonDict] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class Function(_Body):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: JsonDict | None = None
    strict: bool | None = None


class Tool(_Body):
    type: Literal["function"] = "function"
    function: Function


class JsonSchemaFormat(_Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # decoding is held to the schema either way
    json_schema: JsonDict = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type `json_schema` and the key `json_schema` go together")
        return self


class ChatRequest(Request):
    """`document` and `chat_template_kwargs` are additions to the protocol."""

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    document: str | None = None
    chat_template_kwargs: dict[str, bool | int] = {}
