"""The step loop, and the boundary that keeps one request's fault from the others.

Where the device runs on its own, a step's forward pass is launched before the last step's tokens have reached the
host. Its sampling is launched after, so penalties and grammars always see every token.
"""

import contextlib
import logging
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from transom.engine.constraints.constraints import Constraints
from transom.engine.encoding import SpanEncoder
from transom.engine.startup import LoadedModel
from transom.engine.verifying import verify
from transom.errors import INTERNAL_ERROR, StartupError, TransomError, describe_fault
from transom.loading.checkpoint import Checkpoint
from transom.options import EngineOptions
from transom.protocol.events import Event, Move
from transom.protocol.request import Decoding, Generate, Request, Spellings
from transom.protocol.status import EngineStats
from transom.runner.results import PendingResults
from transom.scheduling.budget import Costs, StepSizer
from transom.scheduling.scheduler import Scheduler
from transom.scheduling.sequence import SequenceState
from transom.scheduling.step import Chunk, ChunkResult, Step
from transom.system.logs import about_request

logger = logging.getLogger(__name__)


class _InFlight(NamedTuple):
    step: Step
    results: PendingResults
    started_at: float


class Engine:
    """Takes requests, and gives events a step at a time. One thread drives it.

    No stage of a step catches errors. One in a request's own stage fails that request. One in a stage that requests
    share has the step run again in halves, until the request that causes it is alone.
    """

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, spellings: Callable[[], Spellings] | None = None
    ) -> None:
        """`spellings` is called when the first grammar comes."""
        self.loaded = LoadedModel(checkpoint, options)
        self.info = self.loaded.info
        self._runner = self.loaded.runner
        self._drafting = self.loaded.drafting
        self._reuse_prefixes = options.enable_prefix_caching
        self._overlaps = self.loaded.model.backend.asynchronous and not self._drafting.drafter
        costs = None if options.max_num_batched_tokens else Costs.of(checkpoint.spec)
        self._sizer = StepSizer(self.info.capacity.max_step_tokens, costs)
        self._constraints = Constraints(spellings, self.info.vocab_size)
        self._encoder = SpanEncoder(self.loaded.tower)
        self._scheduler = self._new_scheduler()
        self._in_flight: _InFlight | None = None
        self._requests: set[int] = set()  # the ids of all that have not ended
        self._events: list[Event] = []  # not yet returned
        self._steps = 0
        self._computed_prompt_tokens = 0
        self._committed_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._events)

    @property
    def progress(self) -> tuple[int, int]:
        """Changes for as long as the engine is not stuck."""
        return self._steps, self.loaded.model.layers_run

    @property
    def ranks_alive(self) -> bool:
        return self.loaded.followers is None or self.loaded.followers.alive

    @property
    def moves(self) -> list[Move]:
        """The admissions and preemptions of the latest step."""
        return self._scheduler.moves

    def add(self, request: Request) -> None:
        self._requests.add(request.id)
        with self._boundary(request):
            if request.decoding.grammar:
                self._constraints.add(request)
            else:
                self._scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        """Does nothing for a request that has ended."""
        self._requests.discard(request_id)
        self._constraints.remove(request_id)
        self._scheduler.remove(request_id)

    def step(self) -> list[Event]:
        """Raises only if the engine can serve nobody any more."""
        self._steps += 1
        try:
            self._prepare()
            started_at = time.perf_counter()
            with self.loaded.model.backend.stepping():
                step = self._scheduler.schedule(self._propose_drafts())
                for copy in step.copies:
                    self.loaded.model.copy_page(copy.source, copy.target)
                self._run(step, started_at)
        except Exception as error:  # in the bookkeeping itself, which can then be trusted for nobody
            message = describe_fault(error, logger)
            self._check_device(error)
            self._events += [Event(each, finish_reason="error", error=message) for each in self._requests]
            self._start_afresh()
        events = self._events
        self._events = []
        return events

    def reset(self) -> None:
        """Drop every request and the prefix cache. This is safe wherever a step was interrupted."""
        if self.loaded.followers:
            raise TransomError("A step was interrupted, so the ranks may be out of step; load the model again.")
        self._events = []
        self._start_afresh()

    def warm_up(self) -> None:
        """Run each kernel once, so that no request waits for one to compile."""
        length = self.info.capacity.max_model_len
        prompt = array("i", [0] * min(length, 2))
        for decoding in (Decoding(top_k=2), Decoding(top_p=0.5, logprobs=1)):
            self.add(Request(0, prompt, Generate(3 if length >= 5 else 0, decoding)))
            while self.busy:
                if any(event.error == INTERNAL_ERROR for event in self.step()):
                    raise StartupError("The model failed on its first step; see the log above.")
        self._drafting.forget()
        self._computed_prompt_tokens = 0

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(self._requests) - len(scheduler.running),
            used_pages=dict(scheduler.pool.used),
            cached_pages=len(scheduler.pool.cached),
            running_tokens=sum(sequence.next_position for sequence in scheduler.running.values()),
            computed_prompt_tokens=self._computed_prompt_tokens,
            preemptions=scheduler.preemptions,
            stalls=dict(scheduler.stalls),
            drafted=self._drafting.drafted,
            accepted=self._drafting.accepted,
            device_bytes=torch.cuda.memory_reserved() if self.loaded.model.backend.device.type == "cuda" else 0,
        )

    def held_pages(self) -> dict[int, int]:
        """By running request. A page that several share counts for each."""
        return {request_id: len(sequence.pages) for request_id, sequence in self._scheduler.running.items()}

    # The stages of a step.

    def _prepare(self) -> None:
        """Queue the requests whose grammars have compiled, and encode media for a little while."""
        for request in self._constraints.begin_step(idle=not self._scheduler.running):
            with self._boundary(request):
                self._constraints.start(request)
                self._scheduler.add(request)
        if wanted := self._encoder.next_span(self._scheduler):
            sequence, span = wanted
            with self._boundary(sequence.request):
                if self._encoder.work_on(sequence, span):
                    self._scheduler.mark_encoded(sequence, span)

    def _propose_drafts(self) -> dict[SequenceState, Sequence[int]]:
        drafts: dict[SequenceState, Sequence[int]] = {}
        for sequence, guesses in self._drafting.propose(self._scheduler.running.values()).items():
            with self._boundary(sequence.request):
                constraint = self._constraints.of(sequence.request)
                drafts[sequence] = constraint.look_ahead(guesses) if constraint else guesses
        return drafts

    def _run(self, step: Step, started_at: float) -> None:
        try:
            self._launch(step, started_at)
        except Exception as error:
            self._commit()
            self._isolate(step, error)
        if not self._overlaps:
            self._commit()

    def _launch(self, step: Step, started_at: float) -> None:
        if not step.chunks:
            self._commit()
            return
        previous = self._in_flight.results if self._in_flight else None
        hidden = self._runner.forward(step, self._encoder.embeddings, previous)
        self._commit()
        step = self._ready_to_sample(step)
        results = self._runner.sample(step, hidden, self._constraints.masks)
        self._scheduler.launch(step)
        self._in_flight = _InFlight(step, results, started_at)

    def _ready_to_sample(self, step: Step) -> Step:
        """Without the chunks whose requests have ended meanwhile, or whose grammars must wait for a later step."""
        for request in self._constraints.lacking_masks(chunk.sequence.request for chunk in step.chunks):
            with self._boundary(request):
                if self._constraints.compute_mask(request):
                    self._end(Event(request.id, finish_reason="stop"))
        return step.only(
            chunk for chunk in self._still_wanted(step) if self._constraints.has_mask(chunk.sequence.request)
        )

    def _commit(self) -> None:
        """Wait for the step in flight, if there is one, and hand its results to the scheduler."""
        if self._in_flight is None:
            return
        step, pending, started_at = self._in_flight
        self._in_flight = None
        self._computed_prompt_tokens += sum(chunk.prompt_rows for chunk in step.chunks)
        verified: list[tuple[Chunk, ChunkResult]] = []
        for chunk, sampled in zip(step.chunks, pending.wait(), strict=True):
            if self._scheduler.holds(chunk.sequence):
                with self._boundary(chunk.sequence.request):
                    result = verify(chunk, sampled, self._constraints.of(chunk.sequence.request))
                    self._drafting.observe(chunk, result, pending)
                    verified.append((chunk, result))
        for event in self._scheduler.commit(verified):
            if event.finish_reason:
                self._end(event)
            else:
                self._events.append(event)
        now = time.perf_counter()
        seconds = now - max(self._committed_at, started_at)
        self._committed_at = now
        self._sizer.record(step.rows, step.work, seconds)
        self._drafting.record_step(step, seconds)

    def _still_wanted(self, step: Step) -> list[Chunk]:
        return [chunk for chunk in step.chunks if self._scheduler.holds(chunk.sequence)]

    def _end(self, last: Event) -> None:
        self._events.append(last)
        self.cancel(last.request_id)

    # Faults.

    @contextlib.contextmanager
    def _boundary(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        with about_request(request.log_id):
            message = describe_fault(error, logger)
        self._end(Event(request.id, finish_reason="error", error=message))

    def _isolate(self, step: Step, error: Exception) -> None:
        """A step that raised has changed nothing that its chunks will not write again."""
        self._check_device(error)
        if len(step.chunks) == 1:
            for chunk in self._still_wanted(step):
                self._fail(chunk.sequence.request, error)
            return
        if not step.chunks:
            raise error
        middle = len(step.chunks) // 2
        for half in (step.only(step.chunks[:middle]), step.only(step.chunks[middle:])):
            self._run(half.only(self._still_wanted(half)), time.perf_counter())
            self._commit()

    def _check_device(self, error: Exception) -> None:
        """Raise if no step can run any more: the ranks are out of step, or a GPU's error has stuck."""
        if self.loaded.followers:
            raise error
        if not isinstance(error, TransomError):
            self.loaded.model.rehearse([1]).cpu()

    def _start_afresh(self) -> None:
        old = self._scheduler
        self._scheduler = self._new_scheduler()
        self._scheduler.preemptions = old.preemptions
        self._scheduler.stalls = old.stalls
        self._in_flight = None
        self._requests.clear()
        self._constraints.clear()
        self._encoder.clear()

    def _new_scheduler(self) -> Scheduler:
        capacity = self.info.capacity
        return Scheduler(
            layout=capacity.layout,
            pages=capacity.pages,
            max_sequences=capacity.max_sequences,
            largest_chunk=capacity.largest_chunk,
            sizer=self._sizer,
            reuse_prefixes=self._reuse_prefixes,
        )
