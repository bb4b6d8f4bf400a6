"""From text, token ids or a chat to a prompt."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from transom.errors import RequestError, StartupError
from transom.frontend.chat import Chat, ChatTemplate
from transom.frontend.claims import Claim
from transom.frontend.formats.format import Turn
from transom.frontend.grammar_compiler import GrammarCompiler
from transom.frontend.media.reader import open_image_reader
from transom.frontend.tokenizer.loading import load_vocabulary
from transom.frontend.tokenizer.spellings import spellings_of
from transom.frontend.tokenizer.tokenizer import Tokenizer
from transom.loading.checkpoint import Checkpoint
from transom.loading.files import read_text
from transom.models.registry import FAMILIES
from transom.options import EngineOptions
from transom.protocol.request import Span, Spellings

logger = logging.getLogger(__name__)

# The tokenizer takes this much memory for each byte that it reads, and again for each token that it finds.
_TOKENIZER_BYTES = 100
_COUNTED_FIRST_BYTES = 1 << 20  # a longer text is counted a slice at a time, before it is read whole
_SLICE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Prompt:
    """One input as tokens, with what the engine and the reply need to know of where they came from."""

    token_ids: Sequence[int]
    text: str | None = None  # as the caller gave it
    message_offsets: list[int] = field(default_factory=list)  # where each message's text starts, and the last ends
    spans: tuple[Span, ...] = ()
    turn: Turn | None = None  # of a chat


class TooLongError(RequestError):
    def __init__(self, limit: int, length: int | str) -> None:
        # Gateways match on OpenAI's wording.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your prompt has {length} tokens, "
            "which leaves no room for a reply. Please reduce the length of the prompt.",
            "prompt",
            "context_length_exceeded",
        )
        self.limit = limit
        self.length = length


class PromptEncoder:
    """Holds the tokenizer, the chat template, and the readers of images and grammars, so it needs no file again.

    Threads may share it.
    """

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        family = FAMILIES[checkpoint.spec.family]
        vocabulary = load_vocabulary(checkpoint.path) if checkpoint.path else None
        self.tokenizer: Tokenizer | None = None
        self.stop_ids = checkpoint.stop_ids
        self._template: ChatTemplate | None = None
        self.images = open_image_reader(checkpoint, options)
        self.grammars = GrammarCompiler()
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
        self.tokenizer = Tokenizer(vocabulary, family.needs_bos)
        stop_tokens = [*family.stop_tokens, vocabulary.named_tokens.get("eos_token", "")]
        if source is not None:
            variables = options.default_chat_template_kwargs or {}
            self._template = ChatTemplate(source, vocabulary, self.tokenizer, variables)
            self.stop_ids |= self._template.stop_ids
        self._expected_bos = self.tokenizer.bos if family.needs_bos else None
        self.stop_ids |= self.tokenizer.token_ids(stop_tokens)

    @property
    def input_kinds(self) -> list[str]:
        chat = self._template is not None
        taken = {"token_ids": True, "text": self.tokenizer, "chat": chat, "image": chat and self.images.accepts_images}
        return [kind for kind, is_taken in taken.items() if is_taken]

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("This model has no tokenizer: send token ids as a completions prompt.")
        return self.tokenizer

    def start_workers(self) -> None:
        """Now, so that no request waits for one. The worker for large grammars is seldom needed, and is left."""
        if self.tokenizer:
            self.grammars.quick.start()
        if self.images.accepts_images:
            self.images.worker.start()

    def spellings(self) -> Spellings:
        return spellings_of(self.required_tokenizer())

    def encode(self, prompt: str | Sequence[int] | Chat, add_bos: bool = True, claim: Claim | None = None) -> Prompt:
        claim = claim or Claim()
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, claim)
        if isinstance(prompt, str):
            token_ids, _ = self._tokenize(prompt, add_bos, (), claim)
            return Prompt(token_ids, text=prompt)
        self._check_bos(prompt)
        return Prompt(prompt)

    def _encode_chat(self, chat: Chat, claim: Claim) -> Prompt:
        self.required_tokenizer()
        if self._template is None:
            raise RequestError("This model has no chat template: use completions, or start with --chat-template FILE.")
        rendered = self._template.render(chat, self.images, claim)
        # A chat always gets its BOS: vLLM's clients send add_special_tokens=false to mean that the template adds it.
        token_ids, offsets = self._tokenize(rendered.text, True, rendered.marks, claim)
        spans = self.images.locate(token_ids, rendered.pictures)
        return Prompt(token_ids, message_offsets=offsets, spans=spans, turn=rendered.turn)

    def _tokenize(self, text: str, add_bos: bool, marks: Sequence[int], claim: Claim) -> tuple[list[int], list[int]]:
        tokenizer = self.required_tokenizer()
        if (at_least := len(text) // tokenizer.longest_piece) > self._trained_length:  # not worth tokenising
            raise TooLongError(self._trained_length, f"at least {at_least}")
        nbytes = len(text.encode(errors="replace"))
        tokens = nbytes if nbytes <= _COUNTED_FIRST_BYTES else self._rough_count(text, claim)
        with claim.borrowing(_TOKENIZER_BYTES * (nbytes + tokens), "tokenising its text"):
            return tokenizer.encode(text, add_bos, marks)

    def _rough_count(self, text: str, claim: Claim) -> int:
        """Raises for a text so far past the context that even its exact length is not worth the memory."""
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            token_ids, _ = self._tokenize(text[start : start + _SLICE_CHARACTERS], False, (), claim)
            count += len(token_ids)
            if count > max(_COUNTED_FIRST_BYTES, 2 * self._trained_length):
                raise TooLongError(self._trained_length, f"at least {count // 2}")  # slicing adds a few
        return count

    def _check_bos(self, token_ids: Sequence[int]) -> None:
        lacking = self._expected_bos is not None and len(token_ids) and token_ids[0] != self._expected_bos
        if lacking and self._first_warning.acquire(blocking=False):
            logger.warning(
                "A token-id prompt does not start with BOS (%d), without which Gemma scores badly. "
                "For lm-eval, add add_bos_token=True to --model_args. This is logged once.",
                self._expected_bos,
            )
