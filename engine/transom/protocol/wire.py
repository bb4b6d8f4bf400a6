"""The messages between the server and its engine process, over a socket pair that no one else can reach."""

import pickle
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.protocol.events import Event, Move
from transom.protocol.request import Request
from transom.protocol.status import EngineStats

HEADER = struct.Struct("<Q")
HEARTBEAT_SECONDS = 0.5


@dataclass
class Commands:
    """What the server asks of the engine, in this order."""

    add: list[Request] = field(default_factory=list)
    cancel: list[int] = field(default_factory=list)
    return_freed_memory: bool = False  # a large request has ended


class Update(NamedTuple):
    """What one step gave."""

    moves: list[Move]  # these came first
    events: list[Event]
    stats: EngineStats
    received: int  # how many requests the stats account for, since the start
    held_pages: dict[int, int] | None  # by request; counted only a few times a second


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
