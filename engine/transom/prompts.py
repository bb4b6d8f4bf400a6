"""From text, token ids or a chat to a prompt."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from transom.errors import RequestError, StartupError
from transom.loading.checkpoint import Checkpoint
from transom.loading.files import read_text
from transom.models.registry import FAMILIES
from transom.options import EngineOptions
from transom.text.chat import Chat, ChatTemplate
from transom.text.tokenizer import Tokenizer
from transom.text.vocabulary import load_vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    text: str | None = None  # as the caller gave it
    message_offsets: list[int] = field(default_factory=list)  # where each message's text starts, and the last ends


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        family = FAMILIES[checkpoint.spec.family]
        vocabulary = load_vocabulary(checkpoint.path) if checkpoint.path else None
        self.tokenizer: Tokenizer | None = None
        self.stop_ids = checkpoint.stop_ids
        self._template: ChatTemplate | None = None
        self._expected_bos: int | None = None
        self._first_warning = threading.Lock()  # prompts are encoded on several threads
        self._trained_length = checkpoint.spec.trained_length
        if vocabulary is None:
            if options.chat_template:
                raise StartupError("This model has no tokenizer, so it cannot use --chat-template.")
            return
        source = (
            read_text(Path(options.chat_template).expanduser()) if options.chat_template else vocabulary.chat_template
        )
        if source is not None:
            self._template = ChatTemplate(source, vocabulary, options.default_chat_template_kwargs or {})
        self.tokenizer = Tokenizer(vocabulary, family.needs_bos)
        self._expected_bos = self.tokenizer.bos if family.needs_bos else None
        stop_ids = map(self.tokenizer.token_id, (*family.stop_tokens, vocabulary.named_tokens.get("eos_token", "")))
        self.stop_ids |= {token for token in stop_ids if token is not None}

    @property
    def input_kinds(self) -> list[str]:
        return ["token_ids", *["text"] * bool(self.tokenizer), *["chat"] * bool(self._template)]

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("This model has no tokenizer: send token ids as a completions prompt.")
        return self.tokenizer

    def encode(self, prompt: str | Sequence[int] | Chat, add_bos: bool = True) -> Prompt:
        if not isinstance(prompt, str | Chat):
            self._check_bos(prompt)
            return Prompt(prompt)
        tokenizer = self.required_tokenizer()
        text, marks = (prompt, []) if isinstance(prompt, str) else self._render(prompt)
        if (at_least := len(text) // tokenizer.longest_piece) > self._trained_length:  # not worth tokenising
            raise too_long(self._trained_length, f"at least {at_least}")
        token_ids, offsets = tokenizer.encode(text, add_bos, marks)
        return Prompt(token_ids, prompt if isinstance(prompt, str) else None, offsets)

    def _check_bos(self, token_ids: Sequence[int]) -> None:
        lacking = self._expected_bos is not None and len(token_ids) and token_ids[0] != self._expected_bos
        if lacking and self._first_warning.acquire(blocking=False):
            logger.warning(
                "A token-id prompt does not start with BOS (%d), without which Gemma scores badly. "
                "For lm-eval, add add_bos_token=True to --model_args. This is logged once.",
                self._expected_bos,
            )

    def _render(self, chat: Chat) -> tuple[str, list[int]]:
        if self._template is None:
            raise RequestError("This model has no chat template: use completions, or start with --chat-template FILE.")
        return self._template.render(chat)


def too_long(limit: int, length: int | str) -> RequestError:
    # Gateways match on OpenAI's wording.
    return RequestError(
        f"This model's maximum context length is {limit} tokens. However, your prompt has {length} tokens, "
        "which leaves no room for a reply. Please reduce the length of the prompt.",
        "prompt",
        "context_length_exceeded",
    )
