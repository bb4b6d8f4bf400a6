"""A conversation, in the one shape that every protocol's messages are read into."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from transom.frontend.conversation.refusals import refusal
from transom.frontend.conversation.tools import Json, arguments_object

Role = Literal["system", "user", "assistant"]

# By the names that OpenAI's protocols have for them.
ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ImagePart:
    """An image in a message. It is no dataclass, so that `MarkerGuard` leaves its URL alone."""

    def __init__(self, url: str) -> None:
        self.url = url


Part = str | ImagePart
Parts = list[Part]


@dataclass(kw_only=True)
class Call:
    """A tool call that the model made earlier, with its result if one has come."""

    id: str | None
    name: str
    arguments: Json
    result: str | None = None


@dataclass
class Message:
    """What one speaker said. Neighbouring strings among its parts are joined as lines."""

    role: Role
    parts: Parts
    name: str | None = None
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.parts = joined_parts(self.parts, "\n")

    @property
    def text(self) -> str:
        return _text_of(self.parts)

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


class History:
    """Gathers a request's messages in order, and puts each tool result with its call."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._calls_by_id: dict[str, Call] = {}
        self._latest_calls: Iterator[Call] = iter(())

    def add(self, message: Message) -> None:
        self.messages.append(message)
        if message.calls:
            self._calls_by_id |= {call.id: call for call in reversed(message.calls) if call.id}
            self._latest_calls = iter(message.calls)

    def add_result(self, call_id: Any, parts: Parts, where: str) -> None:
        call = self._calls_by_id.pop(call_id, None) if isinstance(call_id, str) else None
        if call is None or call.result is not None:  # some clients lose ids, or use one for every call
            call = next((call for call in self._latest_calls if call.result is None), None)
        if call is None:
            raise refusal(where, "is a tool result, but answers no earlier tool call")
        call.result = _text_of(parts)
        # Few templates show an image inside a result, so it follows as the user's.
        images: Parts = [part for part in parts if isinstance(part, ImagePart)]
        if images:
            self.messages.append(Message("user", images))


def checked_message(where: str, role: Role, parts: Parts) -> Message:
    message = Message(role, parts)
    if message.images and role != "user":
        raise refusal(where, "has an image, which only a user's message or a tool result may have")
    return message


def checked_call(where: str, *, call_id: Any, name: Any, arguments: Any) -> Call:
    """`arguments` may be JSON text or an object."""
    if not isinstance(name, str):
        raise refusal(where, "is a tool call, and needs a name")
    if isinstance(arguments, str):
        arguments = arguments_object(arguments)
    elif arguments and not isinstance(arguments, Mapping):
        raise refusal(where, "is a tool call, whose arguments must be JSON text or an object")
    return Call(id=call_id if isinstance(call_id, str) else None, name=name, arguments=dict(arguments or {}))


def joined_parts(parts: Iterable[Part], between: str) -> Parts:
    """With no two strings as neighbours."""
    runs: list[list[str] | ImagePart] = []
    for part in parts:
        if isinstance(part, ImagePart):
            runs.append(part)
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [between.join(run) if isinstance(run, list) else run for run in runs]


def _text_of(parts: Parts) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))
