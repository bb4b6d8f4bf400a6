"""The messages between the server and its engine process, over a socket pair that no one else can reach."""

import pickle
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.protocol.events import Event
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

    events: list[Event]
    stats: EngineStats
    received: int  # how many requests the stats account for, since the start


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
