"""What a format provides."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from transom.frontend.conversation.messages import Message
from transom.frontend.conversation.tools import Json, Tool, Toolbox
from transom.frontend.formats.parser import Parser
from transom.frontend.grammar.building import Grammar
from transom.frontend.tokenizer.tokenizer import Tokenizer


class ReplyStart(enum.Enum):
    """Where a prompt leaves the model."""

    MAY_THINK = enum.auto()
    THINKING = enum.auto()
    ANSWERING = enum.auto()  # at the start of a reply, with thinking off
    CONTINUING = enum.auto()  # inside the answer, where no thought can open


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What is expected of the reply to one chat."""

    format: "ChatFormat"
    start: ReplyStart
    toolbox: Toolbox
    end_text: str | None  # what ends it, where that is no one token


class ChatFormat(ABC):
    """One way to write calls and thoughts. It keeps token ids and no tokenizer, so that it is cheap to pickle."""

    stop_tokens: tuple[str, ...] = ()
    foreign_ids: Set[int] = frozenset()  # tokens that open a call which this format cannot read

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[str]) -> None:
        self._ids = {marker: token for marker in markers if (token := tokenizer.token_id(marker)) is not None}
        self.markers = {token: marker for marker, token in self._ids.items()}

    def thinking_variables(self, effort: str) -> Json:
        """What the template needs to hear of a `reasoning_effort`."""
        return {"enable_thinking": effort != "none"}

    @abstractmethod
    def conversation(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Json], list[Json]]:
        """The template's messages, each with a list of parts for content, and its tools. The text is guarded."""

    def shown_result(self, result: str) -> str:
        """A tool's result as it stands in the prompt."""
        return result

    def completed(self, text: str, variables: Mapping[str, Any]) -> str:
        """The prompt, given what the template rendered."""
        return text

    @abstractmethod
    def reply_start(self, prompt: str) -> ReplyStart: ...

    @abstractmethod
    def parser(self, turn: Turn, has_answer_grammar: bool) -> Parser: ...

    @abstractmethod
    def reply_rule(self, turn: Turn, grammar: Grammar) -> str:
        """The whole reply in Lark, up to its stop token."""

    def _token(self, marker: str) -> str:
        return f"<[{self._ids[marker]}]>"


def template_message(message: Message) -> Json:
    entry: Json = {"role": message.role, "content": message.parts}
    if message.name:
        entry["name"] = message.name
    return entry


def reply_choice(toolbox: Toolbox, grammar: Grammar, *, calls: str, text_then_calls: str, text: str = "TEXT?") -> str:
    """What may follow a thought, from a format's own rules. A structured answer stands alone, as forced calls do."""
    if toolbox.required:
        return f"({calls})"
    if grammar.answer:
        return f"({calls} | {grammar.answer})" if toolbox.allowed else grammar.answer
    return f"({text_then_calls} | {text})" if toolbox.allowed else text
