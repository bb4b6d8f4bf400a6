"""One HTTP request's choices, on their way through the engine."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator

from transom.errors import GenerationError, TransomError, describe_fault
from transom.frontend.claims import SMALL_BYTES, Claim
from transom.frontend.output import Output
from transom.frontend.prompts import Prompt
from transom.frontend.reply import Reply
from transom.frontend.requests import LOGPROB_BYTES
from transom.protocol.events import Admitted, Event, Move, Preempted
from transom.system.logs import about_request
from transom_server.engine_client import EngineClient, EngineDownError
from transom_server.metrics import Metrics
from transom_server.reasons import QueueTimeoutError, StalledReaderError, reason_of
from transom_server.record import Record, Work

logger = logging.getLogger(__name__)

_MAX_UNREAD_TOKENS = 8192  # past what the socket buffers hold, and beside one step's worth
_UNREAD_TOKEN_BYTES = 800
_KEPT_TOKEN_BYTES = 128  # in a reply that is sent whole


class Generation:
    """Choice `i` of prompt `p` has index `p * n + i`. Outputs are made as events arrive, whoever is reading."""

    def __init__(
        self,
        *,
        prompts: list[Prompt],
        replies: list[Reply],
        claim: Claim,
        record: Record,
        engine: EngineClient,
        metrics: Metrics,
    ) -> None:
        self.prompts = prompts
        self.replies = replies
        self.work = Work(prompt_tokens=sum(len(prompt.token_ids) for prompt in prompts), sequences=len(replies))
        self._record = record
        self._claim = claim
        self._claimed = 0  # for outputs
        self._engine = engine
        self._metrics = metrics
        self._unread: deque[tuple[int, Output]] = deque()
        self._news = asyncio.Event()
        self._left_queue = asyncio.Event()
        self._cache_counted: set[int] = set()  # the choices whose cached tokens are in the total
        self._finish_reasons: list[str] = []
        self._error: TransomError | None = None
        self._first_token_at: dict[int, float] = {}
        self._last_token_at: dict[int, float] = {}
        self._closed = False

    @property
    def reasoning_tokens(self) -> int:
        return sum(reply.reasoning_tokens for reply in self.replies)

    def prompt_of(self, index: int) -> Prompt:
        return self.prompts[index * len(self.prompts) // len(self.replies)]

    def start(self) -> None:
        self._record.work = self.work
        for index, reply in enumerate(self.replies):
            request = dataclasses.replace(reply.request, log_id=self._record.id)
            self._engine.submit(request, functools.partial(self._on_event, index))

    async def refuse_unless_started(self, seconds: float) -> None:
        """Return when a choice runs. Once one has, the others may wait for as long as it takes."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._left_queue.wait(), seconds)
        if not self._left_queue.is_set():
            await self._engine.end_of_step()  # which may have admitted it in good time
        if not self._left_queue.is_set():
            self.close("rejected")
            raise QueueTimeoutError(f"The request waited in the queue for over {seconds:g} seconds; try again shortly.")

    def close(self, outcome: str = "aborted") -> None:
        """Stop whatever still runs, and count the request once."""
        if self._closed:
            return
        self._closed = True
        self._news.set()
        self._left_queue.set()
        self.work.end(outcome)
        for reply in self.replies:
            self._engine.cancel(reply.request.id)
        self._metrics.count_request(outcome)
        if outcome in ("stop", "length"):
            self._metrics.request_seconds.observe(time.monotonic() - self._record.arrived_at)
            self._metrics.longest_reply.observe(max(reply.generated for reply in self.replies))

    def fail(self, error: Exception) -> TransomError:
        """End it for an error, and return what its client is to be told."""
        with about_request(self._record.id):
            self._error = error if isinstance(error, TransomError) else GenerationError(describe_fault(error, logger))
        self._record.note_error(reason_of(self._error))
        self.close("error")
        return self._error

    async def outputs(self, patience: float, keeping: bool) -> AsyncIterator[tuple[int, Output] | None]:
        """(choice index, piece), or None after each `patience` seconds of silence. A reader may be `keeping` them."""
        while self._unread or not self._closed:
            if self._unread:
                index, output = self._unread.popleft()
                yield index, output
                freed = _UNREAD_TOKEN_BYTES - _KEPT_TOKEN_BYTES if keeping else _unread_bytes(output)
                self._claimed -= freed
                self._claim.release(freed)
                continue
            self._news.clear()
            timer = asyncio.get_running_loop().call_later(patience, self._news.set)
            await self._news.wait()
            timer.cancel()
            if not (self._unread or self._closed):
                yield None
        if self._error:
            raise self._error

    def _on_event(self, index: int, event: Move | Event | None) -> None:
        """The engine's one receiver calls this, so no error may get out."""
        try:
            if event is None:
                raise EngineDownError(self._engine.failure)
            if isinstance(event, Event):
                self._take(index, event)
            else:
                self._follow(index, event)
        except Exception as error:
            self.fail(error)

    def _follow(self, index: int, move: Move) -> None:
        work = self.work
        match move:
            case Admitted():
                work.running.add(move.request_id)
                work.admitted_at = work.admitted_at or move.at
                self._count_cached(index, move.cached_tokens)
                self._left_queue.set()
            case Preempted():
                work.running.discard(move.request_id)
                work.preemptions += 1

    def _count_cached(self, index: int, tokens: int) -> None:
        """A prompt counts once, by its first choice."""
        if self.replies[index].request.choice == 0 and index not in self._cache_counted:
            self._cache_counted.add(index)
            self.work.cached_tokens += tokens

    def _take(self, index: int, event: Event) -> None:
        reply = self.replies[index]
        output = reply.add(event)
        nbytes = _unread_bytes(output)
        self._claim.add(nbytes, "its reply", urgent=self._claimed < SMALL_BYTES)
        self._claimed += nbytes
        self._measure(index, event)
        self._unread.append((index, output))
        self._news.set()
        if output.finish_reason:
            self._engine.cancel(reply.request.id)  # a stop string ends it here first
            self.work.running.discard(reply.request.id)
            decode_seconds = self._last_token_at[index] - self._first_token_at[index]
            self._finish_reasons.append("length" if output.finish_reason == "length" else "stop")
            self._metrics.count_finished(reply, self._finish_reasons[-1], decode_seconds)
            if len(self._finish_reasons) == len(self.replies):
                self.close("length" if "length" in self._finish_reasons else "stop")
        elif len(self._unread) > _MAX_UNREAD_TOKENS + len(self.replies):
            self._unread.clear()
            self._error = StalledReaderError("The stream was ended because its client stopped reading.")
            self._record.note_error(reason_of(self._error))
            self.close()

    def _measure(self, index: int, event: Event) -> None:
        metrics = self._metrics
        request = self.replies[index].request
        now = time.monotonic()
        if event.prompt:
            self._first_token_at[index] = now
            self.work.first_token_at = self.work.first_token_at or now
            self._count_cached(index, event.prompt.cached_tokens)
            metrics.prefill_seconds.observe(event.prompt.prefill_seconds)
            metrics.queue_seconds.observe(event.prompt.queue_seconds)
            metrics.first_token_seconds.observe(now - self._record.arrived_at)
            if request.choice == 0:
                metrics.prompt_tokens.inc(len(request.prompt))
                metrics.cached_tokens.inc(event.prompt.cached_tokens)
        else:
            metrics.inter_token_seconds.observe(now - self._last_token_at[index])
        self._last_token_at[index] = now
        if event.token is not None:
            self.work.generated_tokens += 1
            metrics.generated_tokens.inc()


def _unread_bytes(output: Output) -> int:
    return _UNREAD_TOKEN_BYTES + LOGPROB_BYTES * sum(1 + len(entry.top) for entry in output.logprobs)
