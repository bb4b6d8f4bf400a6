"""One HTTP request, from its first byte to its last."""

from dataclasses import dataclass

from transom.frontend.claims import Claim
from transom_server.generation import Generation
from transom_server.record import Record


@dataclass
class Exchange:
    """All that a request holds. The gate stops it however the request ends, so no route has to."""

    claim: Claim
    record: Record
    body: bytes = b""
    parsed_bytes: int = 0  # what the body takes as objects
    generation: Generation | None = None

    def stop(self) -> None:
        """End its work and drop what it holds. Its claim is still to be closed."""
        if self.generation:
            self.generation.close()
        self.claim.abandon()
        self.generation = None
        self.body = b""
