"""What Responses and Messages share: a reply is a run of blocks, each of which opens, grows and closes."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from transom.errors import TransomError
from transom.frontend.conversation.tools import Json
from transom.frontend.output import Output, ToolCall
from transom_server.api.replying import BodyT, GenerationReply, encode
from transom_server.generation import Generation
from transom_server.service import Service

Kind = Literal["thought", "text", "call"]


@dataclass
class ContentBlock:
    """One thought, one run of text or one call, within a reply."""

    index: int
    kind: Kind
    call: ToolCall | None  # its first piece
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksReply(GenerationReply[BodyT]):
    """A reply that is sent as blocks. An unstreamed one goes through the same steps, and keeps only the blocks."""

    def __init__(self, service: Service, request: BodyT, generation: Generation) -> None:
        super().__init__(service, request, generation)
        self.id = uuid.uuid4().hex
        self.blocks: list[ContentBlock] = []
        self.last = Output()

    @abstractmethod
    def body_object(self) -> Json:
        """The finished reply."""

    @abstractmethod
    def opened(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: ContentBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self, error: TransomError | None) -> Iterator[Json]: ...

    def collect(self, index: int, output: Output) -> None:
        list(self._advance(output))

    def whole(self) -> bytes:
        return encode(self.body_object())

    def events(self, index: int, output: Output) -> bytes:
        return self.framed(self._advance(output))

    def last_events(self, error: TransomError | None) -> bytes:
        return self.framed(self.ended(error))

    def framed(self, events: Iterable[Json]) -> bytes:
        return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event)) for event in events)

    def _advance(self, output: Output) -> Iterator[Json]:
        self.last = output
        # One token can end a call and begin what follows it, so the rest of an open call comes first.
        for piece in output.tool_calls:
            if piece.id is None:
                yield from self._grow(piece.arguments)
        if output.reasoning:
            yield from self._write("thought", output.reasoning)
        if output.text:
            yield from self._write("text", output.text)
        for piece in output.tool_calls:
            if piece.id is not None:
                yield from self._open("call", piece)
                yield from self._grow(piece.arguments)
        if output.finish_reason:
            if not self.blocks:
                yield from self._open("text")
            self.blocks[-1].cut_short = output.finish_reason == "length"
            yield from self.closed(self.blocks[-1])

    def _write(self, kind: Kind, text: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        yield from self._grow(text)

    def _open(self, kind: Kind, call: ToolCall | None = None) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(ContentBlock(index=len(self.blocks), kind=kind, call=call))
        yield from self.opened(self.blocks[-1])

    def _grow(self, text: str) -> Iterator[Json]:
        if text:
            self.blocks[-1].pieces.append(text)
            yield from self.grew(self.blocks[-1], text)
