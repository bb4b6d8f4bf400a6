"""Renders a chat with the model's own template."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from transom.errors import RequestError, StartupError
from transom.text.markers import MarkerGuard
from transom.text.messages import Message, plain_messages
from transom.text.vocabulary import Vocabulary

_BETWEEN_FOLDED = "\n\n"
_RESERVED_VARIABLES = {
    *("messages", "conversations", "chat_template", "tools", "documents"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


class ChatTemplate:
    """Roles that a template lacks, and turns that it wants to alternate, are folded together in order."""

    def __init__(self, source: str, vocabulary: Vocabulary, variables: Mapping[str, Any]) -> None:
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
        self._has_developer = "developer" in source and bool(self._probe("developer", "user"))
        self._repeats_roles = bool(self._probe("user", "user"))

    def render(self, chat: Chat) -> tuple[str, list[int]]:
        """The prompt, and the character at which each message's text starts and at which the last one's ends."""
        if reserved := _RESERVED_VARIABLES & set(chat.variables):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs")
        given = plain_messages(chat.messages)
        messages = self._guard.protect(self._folded(given))
        try:
            text = self._render(
                messages,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **self._guard.protect(chat.variables),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template refused these messages: {str(error)[:300]}", "messages") from None
        return text, _boundaries(text, [self._guard.protect(message["content"]).strip() for message in given])

    def _render(self, messages: list[Message], **variables: Any) -> str:
        rendered, _ = render_jinja_template([messages], chat_template=self._source, **self._variables | variables)
        return str(rendered[0])

    def _probe(self, *roles: str) -> str | None:
        """A trial chat's text, or None if the template refuses it or drops a message."""
        messages = [{"role": role, "content": f"<{index}>"} for index, role in enumerate(roles)]
        try:
            text = self._render(messages, add_generation_prompt=True)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "mend it or give --chat-template."
            ) from None
        except Exception:
            return None
        return text if all(message["content"] in text for message in messages) else None

    def _folded(self, messages: list[Message]) -> list[Message]:
        renamed, leading = [], True
        for message in messages:
            role = "system" if message["role"] == "developer" and not self._has_developer else message["role"]
            leading = leading and role == "system"
            if role == "system" and not (self._has_system if leading else self._has_late_system):
                role = "user"
            renamed.append(message | {"role": role})
        folded = []
        for role, group in itertools.groupby(renamed, key=lambda message: message["role"]):
            run = list(group)
            if not self._repeats_roles or (role == "system" and not self._has_late_system):
                run = [run[0] | {"content": _BETWEEN_FOLDED.join(message["content"] for message in run)}]
            folded += run
        return folded


def _boundaries(text: str, contents: list[str]) -> list[int]:
    """A message that the template rewrote or dropped is placed where the one before it ended."""
    starts, cursor = [], 0
    for content in contents:
        start = text.find(content, cursor, cursor + len(content) + 16_384)  # bounded, so that a miss is cheap
        starts.append(max(start, cursor))
        cursor = cursor if start < 0 else start + len(content)
    return [*starts, cursor]
