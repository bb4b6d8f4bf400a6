"""Request fields that routes share. A field that is not listed here is refused, never ignored."""

import dataclasses
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from transom.errors import RequestError
from transom.params import SamplingParams
from transom.text.chat import Chat

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]

# They cannot change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "include_obfuscation", "cache_prompt"),
    *("separate_reasoning", "stream_reasoning", "include_reasoning"),  # routers add these
}
# Features that we lack, with the values that ask for none of them.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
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


class Body(BaseModel):
    model_config: ClassVar[ConfigDict] = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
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
    messages: list[dict[str, Any]] = Field([], fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        return Chat(self.messages, self.add_generation_prompt, self.continue_final_message, self.chat_template_kwargs)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ModelBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    add_special_tokens: bool = True
    max_completion_tokens: int | None = None
    # SamplingParams has the defaults and ranges of these.
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None

    def sampling_params(
        self, logprobs: int | None, prompt_logprobs: int | None, max_tokens: int | None
    ) -> SamplingParams:
        """`max_tokens` is the route's default."""
        shared = {field.name for field in dataclasses.fields(SamplingParams)} & GenerationBody.model_fields.keys()
        given = {name: getattr(self, name) for name in shared & self.model_fields_set}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if max_tokens is not None:
            given.setdefault("max_tokens", max(max_tokens, self.min_tokens or 0))
        return SamplingParams(**given, logprobs=logprobs, prompt_logprobs=prompt_logprobs)


def require(condition: object, message: str, param: str) -> None:
    if not condition:
        raise RequestError(message, param)
