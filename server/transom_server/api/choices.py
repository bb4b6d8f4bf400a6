"""The envelope that chat and completions share."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from typing import TypeVar

from transom.errors import TransomError
from transom.frontend.conversation.tools import Json
from transom.frontend.output import Output, joined
from transom_server.api.errors import error_object
from transom_server.api.replying import GenerationReply, encode
from transom_server.api.schema import GenerationBody
from transom_server.generation import Generation
from transom_server.service import Service

BodyT = TypeVar("BodyT", bound=GenerationBody)

_DONE = b"data: [DONE]\n\n"
_BATCH = 32


class ChoicesReply(GenerationReply[BodyT]):
    """A subclass shapes the choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: BodyT, generation: Generation) -> None:
        super().__init__(service, request, generation)
        self.tokenizer = service.encoder.tokenizer
        self.repeats_prompt = request.return_token_ids
        self._begun: set[int] = set()
        self._latest: dict[int, list[Output]] = defaultdict(list)
        self._batches: dict[int, list[Output]] = defaultdict(list)
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model_name,
        }

    @abstractmethod
    def choice(self, index: int, output: Output, first: bool) -> Json:
        """A choice's own fields, for all of its output or for one piece."""

    def extras(self, first: bool) -> Json:
        """Further fields for the whole body, or for a chunk."""
        return {}

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) if self.tokenizer else f"token_id:{token}".encode()

    def token_text(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it, so that no two tokens look alike."""
        spelled = self.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def collect(self, index: int, output: Output) -> None:
        """Pieces are joined in batches, since one that stands alone is several times the size of its token."""
        latest = self._latest[index]
        latest.append(output)
        if len(latest) == _BATCH or output.finish_reason:
            self._batches[index].append(joined(self._latest.pop(index)))

    def whole(self) -> bytes:
        pieces = self._batches
        # Choice by choice, since one call to the JSON encoder holds the interpreter until it returns.
        choices = (encode(self._choice(index, joined(pieces.pop(index)), True)) for index in sorted(pieces))
        head = encode(self._envelope | {"usage": self._usage()} | self.extras(True))
        return b'%s,"choices":[%s]}' % (head[:-1], b",".join(choices))

    def events(self, index: int, output: Output) -> bytes:
        choice = self._choice(index, output, index not in self._begun)
        chunk = self._envelope | {"choices": [choice]} | self.extras(not self._begun)
        self._begun.add(index)
        if (options := self.request.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def last_events(self, error: TransomError | None) -> bytes:
        if error:
            return _event(error_object(error)[1]) + _DONE
        if self.request.stream_options.include_usage:
            return _event(self._envelope | {"choices": [], "usage": self._usage()}) + _DONE
        return _DONE

    def _choice(self, index: int, output: Output, first: bool) -> Json:
        choice = {"index": index, **self.choice(index, output, first), "finish_reason": output.finish_reason}
        return choice | {"token_ids": output.token_ids} if self.request.return_token_ids else choice

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "prompt_tokens": generation.work.prompt_tokens,
            "completion_tokens": generation.work.generated_tokens,
            "total_tokens": generation.work.prompt_tokens + generation.work.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.work.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
        }


def _event(value: Json) -> bytes:
    return b"data: %s\n\n" % encode(value)
