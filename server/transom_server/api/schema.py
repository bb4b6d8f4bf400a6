"""Request fields that routes share. A field that is not listed is refused, except by an `AgentBody`."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, create_model, model_validator

from transom.errors import RequestError
from transom.frontend.chat import Chat, checked_effort
from transom.frontend.conversation.chat_completions import read_messages, read_toolbox
from transom.frontend.conversation.refusals import sent_as
from transom.frontend.conversation.tools import Json
from transom.params import MAX_TOKEN_LIST, SamplingParams

Objects = Annotated[list[Json], Field(fail_fast=True)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_MAX_FIELDS = 256

# They cannot change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "include_obfuscation", "cache_prompt"),
    *("separate_reasoning", "stream_reasoning"),  # routers add these
}
# Features that we lack, with the values that ask for none of them.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "include_reasoning": [True, False],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "best_of": [1],
    "suffix": [""],
    "use_beam_search": [False],
    "length_penalty": [1],
    "echo": [False],
    "no_stop_trim": [False],
    "return_hidden_states": [False],
}


def _within_limit(bias: Any) -> Any:
    """Before each entry is converted, which happens on the event loop."""
    too_long = isinstance(bias, dict) and len(bias) > MAX_TOKEN_LIST
    require(not too_long, f"logit_bias may name at most {MAX_TOKEN_LIST} tokens.", "logit_bias")
    return bias


class Body(BaseModel):
    """A request's JSON. A field that is null, or that asks for nothing, is the same as a missing one."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:  # each unknown one would get an error of its own
            raise RequestError(f"A request may have at most {_MAX_FIELDS} fields.")
        return {
            key: value
            for key, value in data.items()
            if value is not None
            and key not in _IGNORED
            and (key in cls.model_fields or value not in _NEUTRAL.get(key, []))
        }


class ModelBody(Body):
    model: str | None = None


class ChatFields(Body):
    """The conversation of a chat completion, which `/tokenize` also takes."""

    messages: Objects = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: Objects = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    def chat(self) -> Chat:
        """This takes time by the size of the body, so it belongs off the event loop."""
        return Chat(
            messages=read_messages(self.messages),
            toolbox=read_toolbox(self.tools, self.tool_choice, parallel=self.parallel_tool_calls),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
            reasoning_effort=checked_effort(self.reasoning_effort, "reasoning_effort"),
        )


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


def _sampling_fields() -> dict[str, Any]:
    """The fields of `SamplingParams`, which has their defaults and ranges, but for those that routes respell."""
    types = get_type_hints(SamplingParams) | {
        "logit_bias": Annotated[dict[int, float], BeforeValidator(_within_limit)],
        "stop": str | Annotated[list[str], Field(fail_fast=True)],
        "stop_token_ids": TokenIds,
        "structured_outputs": Json,
    }
    return {name: (kind | None, None) for name, kind in types.items() if name not in _SPELLED_BY_ROUTE}


_SPELLED_BY_ROUTE = ("n", "logprobs", "prompt_logprobs")
_SAMPLING_FIELDS = _sampling_fields()
_SamplingFields: Any = create_model("SamplingFields", __base__=ModelBody, **_SAMPLING_FIELDS)


class SamplingBody(_SamplingFields):  # type: ignore[misc]
    """What all four generating routes take."""

    # Shared code blames a field by its own name. These are the route's names for the same things.
    route_names: ClassVar[dict[str, tuple[str, ...]]] = {}

    stream: bool = False

    def params(self, **overrides: Any) -> SamplingParams:
        """An override of None leaves the field as it is."""
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS.keys() & self.model_fields_set}
        twice = "structured_outputs" in given and overrides.get("structured_outputs")
        require(not twice, "Give either structured_outputs or a response format, not both.", "structured_outputs")
        with self.naming_what_was_sent():
            return SamplingParams(**given | {name: value for name, value in overrides.items() if value is not None})

    @contextlib.contextmanager
    def naming_what_was_sent(self) -> Iterator[None]:
        with contextlib.ExitStack() as renamings:
            for own, names in self.route_names.items():
                sent = next((name for name in (own, *names) if name in self.model_fields_set), own)
                renamings.enter_context(sent_as(own, sent))
            yield


class GenerationBody(SamplingBody):
    """What chat and completions add."""

    route_names: ClassVar = {
        "prompt": ("messages",),
        "max_tokens": ("max_completion_tokens",),
        "structured_outputs": ("response_format",),
    }

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    add_special_tokens: bool = True
    max_completion_tokens: int | None = None
    n: int | None = None
    response_format: Json | None = None

    def sampling_params(
        self, logprobs: int | None, prompt_logprobs: int | None, max_tokens: int | None
    ) -> SamplingParams:
        """`max_tokens` is the route's default."""
        default = None if max_tokens is None else max(max_tokens, self.min_tokens or 0)
        limits = (self.max_completion_tokens, self.max_tokens, default)
        return self.params(
            n=self.n,
            max_tokens=next((limit for limit in limits if limit is not None), None),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=structured_outputs(self.response_format, "response_format"),
        )


class AgentBody(SamplingBody):
    """Coding agents add hints with every release, so on their routes a field that is not listed is ignored."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="ignore")

    chat_template_kwargs: Json = Field({})
    tools: Objects = Field([])


def structured_outputs(given: Any, param: str) -> Json | None:
    """From a response format, in any of the three protocols' shapes."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return {"json": schema}
    raise RequestError(f"{param} must have the type text, json_object, or json_schema with a schema.", param)


def require(condition: object, message: str, param: str) -> None:
    if not condition:
        raise RequestError(message, param)
