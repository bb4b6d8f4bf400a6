"""Renders a chat with the model's own template."""

import itertools
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from transom.errors import RequestError, StartupError
from transom.frontend.claims import Claim
from transom.frontend.conversation.messages import Message, Parts, joined_parts
from transom.frontend.conversation.refusals import refusal, sent_as
from transom.frontend.conversation.tools import Json, Toolbox
from transom.frontend.formats.format import ChatFormat, ReplyStart, Turn
from transom.frontend.formats.prompted import PromptedFormat
from transom.frontend.media.reader import ImageReader, Picture
from transom.frontend.tokenizer.markers import MarkerGuard
from transom.frontend.tokenizer.tokenizer import Tokenizer
from transom.frontend.tokenizer.vocabulary import Vocabulary
from transom.frontend.turn_end import TurnEnd, find_turn_end
from transom.models.registry import FAMILIES

MAX_MESSAGES = 4096  # some templates take time that grows with the square of their number

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_FULL_SEARCHES = 16
_NEAR_CHARACTERS = 16_384
_BETWEEN_FOLDED = "\n\n"
_RESERVED_VARIABLES = {
    *("messages", "conversations", "chat_template", "tools", "documents"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


@dataclass(kw_only=True)
class Chat:
    """A conversation to answer, from whichever protocol."""

    messages: list[Message]
    toolbox: Toolbox = field(default_factory=Toolbox)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    reasoning_effort: str | None = None  # from `checked_effort`
    messages_field: str = "messages"  # what the client calls them, for errors
    has_images: bool = field(init=False)

    def __post_init__(self) -> None:
        if not self.messages:
            raise refusal(self.messages_field, "must not be empty")
        if reserved := _RESERVED_VARIABLES & set(self.variables):
            raise refusal("chat_template_kwargs", f"may not set {min(reserved)}")
        self.has_images = any(message.images for message in self.messages)


def checked_effort(effort: Any, where: str) -> str | None:
    if effort is None:
        return None
    if effort not in _EFFORTS:
        raise refusal(where, f"must be one of {', '.join(_EFFORTS)}")
    return str(effort)


@dataclass(frozen=True, kw_only=True)
class Rendered:
    """A chat as the text of a prompt."""

    text: str
    marks: list[int]  # the character at which each message or tool result starts, and at which the last one ends
    pictures: list[Picture]
    turn: Turn


class ChatTemplate:
    """A model's Jinja template, and what trial chats have shown about it.

    Roles that it lacks, and turns that it wants to alternate, are folded together in order.
    """

    def __init__(self, source: str, vocabulary: Vocabulary, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.format = _choose_format(source, tokenizer)
        self._source = source
        self._variables = {**vocabulary.named_tokens, **variables}
        self._guard = MarkerGuard(vocabulary.tokenizer, source)
        if reserved := _RESERVED_VARIABLES & set(variables):
            raise StartupError(f"--default-chat-template-kwargs may not set {min(reserved)}; remove it.")
        if self._probe("user") is None:
            raise StartupError(
                "The chat template does not show a user's message; give a working one with --chat-template."
            )
        first_system = self._probe("system", "user")
        self._has_system = first_system is not None and f"<0>{_BETWEEN_FOLDED}<1>" not in first_system
        self._has_late_system = self._has_system and bool(self._probe("user", "assistant", "system", "user"))
        self._repeats_roles = bool(self._probe("user", "user"))
        self._turn_end = self._find_turn_end(tokenizer)
        self.stop_ids = tokenizer.token_ids(self.format.stop_tokens)
        if self._turn_end.token is not None:
            self.stop_ids.add(self._turn_end.token)

    def render(self, chat: Chat, images: ImageReader, claim: Claim) -> Rendered:
        with sent_as("messages", chat.messages_field):
            try:
                variables = self._variables | self._request_variables(chat)
                messages = self._guard.protect(chat.messages)
                entries, tools = self.format.conversation(messages, self._guard.protect(chat.toolbox.tools))
            except RecursionError:
                raise RequestError("A tool call's arguments, or a tool, are nested too deeply.", "messages") from None
            if len(entries) > MAX_MESSAGES:
                raise refusal("messages", f"may hold at most {MAX_MESSAGES} messages")
            urls = [image.url for message in messages for image in message.images]
            pictures = images.read(urls, claim)
            text = self._prompt(chat, entries, tools, variables)
            start = ReplyStart.CONTINUING if chat.continue_final_message else self.format.reply_start(text)
            text = images.expand(text, pictures)
        turn = Turn(format=self.format, start=start, toolbox=chat.toolbox, end_text=self._turn_end.text)
        return Rendered(text=text, marks=_boundaries(text, self._shown(messages)), pictures=pictures, turn=turn)

    def _request_variables(self, chat: Chat) -> Json:
        thinking = self.format.thinking_variables(chat.reasoning_effort) if chat.reasoning_effort else {}
        return thinking | dict(self._guard.protect(chat.variables))

    def _prompt(self, chat: Chat, entries: list[Json], tools: list[Json], variables: Json) -> str:
        try:
            text = self._render(
                [entry | {"content": _content(entry["content"])} for entry in self._folded(entries)],
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tools=tools or None,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template refused these messages: {str(error)[:300]}", "messages") from None
        return self.format.completed(text, variables)

    def _shown(self, messages: list[Message]) -> Iterator[list[str]]:
        """The parts of each message and result as they stand in the prompt. An image counts as no text."""
        for message in messages:
            yield [part.strip() if isinstance(part, str) else "" for part in message.parts] or [""]
            yield from ([self.format.shown_result(call.result)] for call in message.calls if call.result is not None)

    def _render(self, messages: list[Json], **variables: Any) -> str:
        rendered, _ = render_jinja_template([messages], chat_template=self._source, **variables)
        return str(rendered[0])

    def _probe(self, *roles: str, add_generation_prompt: bool = True) -> str | None:
        """A trial chat's text, or None if the template refuses it or drops a message. They say `<0>`, `<1>`, ..."""
        messages = [{"role": role, "content": f"<{index}>"} for index, role in enumerate(roles)]
        try:
            text = self._render(messages, add_generation_prompt=add_generation_prompt, **self._variables)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "mend it or give --chat-template."
            ) from None
        except Exception:
            return None
        return text if all(message["content"] in text for message in messages) else None

    def _find_turn_end(self, tokenizer: Tokenizer) -> TurnEnd:
        """Where a template writes nothing after a last reply, a turn is ended by the opening of the next."""
        last = self._probe("user", "assistant", add_generation_prompt=False) or ""
        followed = self._probe("user", "assistant", "user") or ""
        after_last = last.partition("<1>")[2]
        before_next = followed.partition("<1>")[2].partition("<2>")[0]
        end = find_turn_end([after_last, before_next], tokenizer)
        return TurnEnd() if end.token in self.format.markers else end  # those also stand inside a reply

    def _folded(self, entries: list[Json]) -> list[Json]:
        renamed = []
        leading = True
        for entry in entries:
            leading = leading and entry["role"] == "system"
            lacking = entry["role"] == "system" and not (self._has_system if leading else self._has_late_system)
            renamed.append(entry | {"role": "user"} if lacking else entry)
        folded = []
        for role, group in itertools.groupby(renamed, key=lambda entry: entry["role"]):
            run = list(group)
            if not self._repeats_roles or (role == "system" and not self._has_late_system):
                parts = (part for entry in run for part in entry["content"])
                run = [run[0] | {"content": joined_parts(parts, _BETWEEN_FOLDED)}]
            folded += run
        return folded


def _choose_format(template: str, tokenizer: Tokenizer) -> ChatFormat:
    """A family's own format needs both a template that writes it and a tokenizer with its markers."""
    for family in FAMILIES.values():
        if family.chat_format and family.chat_format.template_sign in template:
            own = pkgutil.resolve_name(family.chat_format.class_name)
            if all(tokenizer.token_id(marker) in tokenizer.marker_ids for marker in own.needed):
                chosen: ChatFormat = own(tokenizer, own.needed)
                return chosen
    return PromptedFormat(tokenizer, template)


def _content(parts: Parts) -> str | list[Json]:
    """A string where there is no image, since many templates take nothing else."""
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]


def _boundaries(text: str, messages: Iterable[list[str]]) -> list[int]:
    """A part that the template rewrote or dropped is placed where the one before it ended."""
    starts = []
    cursor = 0
    misses = 0
    for parts in messages:
        for index, part in enumerate(parts):
            # Tools can put any distance between two messages, but many misses must not each search all of it.
            limit = None if misses < _FULL_SEARCHES else cursor + len(part) + _NEAR_CHARACTERS
            start = text.find(part, cursor, limit)
            if index == 0:
                starts.append(max(start, cursor))
            if start < 0:
                misses += 1
            else:
                cursor = start + len(part)
    return [*starts, cursor]
