"""The requests under way, and the one account that is given of each when it ends."""

import logging
import time
from collections import deque
from typing import TYPE_CHECKING

from transom_server.exchange import Exchange
from transom_server.metrics import Metrics
from transom_server.reasons import CLIENT_DISCONNECTED
from transom_server.record import GENERATING_ROUTES, Record

if TYPE_CHECKING:
    from transom_server.tracing import Tracing

logger = logging.getLogger(__name__)

_RECENT = 20
_NO_REPLY_STATUS = 499  # as nginx logs a client that left before its reply began


class Journal:
    """Logs, counts and traces each request once, and remembers the last few generations for the dashboard."""

    def __init__(self, model_name: str, metrics: Metrics, tracing: "Tracing | None") -> None:
        self.active: dict[Record, Exchange] = {}  # oldest first
        self.recent: deque[Record] = deque(maxlen=_RECENT)  # newest first
        self._model_name = model_name
        self._metrics = metrics
        self._tracing = tracing

    def begin(self, exchange: Exchange) -> None:
        if exchange.record.route in GENERATING_ROUTES:
            self.active[exchange.record] = exchange

    def end(self, record: Record) -> None:
        """A request that its connection refuses may be ended by the gate too."""
        self.active.pop(record, None)
        if record.ended_at or record.is_routine:
            return
        record.ended_at = time.monotonic()
        record.status = record.status or _NO_REPLY_STATUS
        if record.route in GENERATING_ROUTES and record.method == "POST":
            self.recent.appendleft(record)
        if record.error and record.was_refused:
            self._metrics.count_refusal(record.route, record.error)
        facts = record.facts() | {"model": self._model_name}
        if self._tracing:
            facts["trace_id"] = self._tracing.add(record, facts)
        level = logging.INFO if record.error in (None, CLIENT_DISCONNECTED) else logging.WARNING
        logger.log(level, "request", extra={"fields": facts})
