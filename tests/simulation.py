"""The scheduler and cache with no model."""

import itertools
from array import array

from transom.description.cache_layout import CacheLayout
from transom.description.spec import LayerSpec
from transom.engine.verifying import verify
from transom.protocol.request import Generate, Request, Scope
from transom.scheduling.budget import StepSizer
from transom.scheduling.scheduler import Scheduler
from transom.scheduling.step import ChunkResult, Sample
from transom_kernels.geometry import KVShape


def make_layout(local, global_, window):
    kv = KVShape(1, 16, 16)
    return CacheLayout([LayerSpec(window, 1, kv, ())] * local + [LayerSpec(None, 1, kv, ())] * global_, 2)


def answer(chunk):
    """Each reply repeats its request's seed."""
    samples = [Sample(chunk.sequence.request.task.seed)] * chunk.sampled_rows
    return verify(chunk, ChunkResult(samples), None)


class Simulation:
    def __init__(self, layout, pages, sequences=256, pace=512, reuse=True, largest_span=0):
        self.sizer = StepSizer(pace) if isinstance(pace, int) else pace
        self.scheduler = Scheduler(
            layout=layout,
            pages=pages,
            max_sequences=sequences,
            largest_chunk=max(self.sizer.max_tokens, largest_span),
            sizer=self.sizer,
            reuse_prefixes=reuse,
        )
        self.finished = {}
        self.computed_tokens = 0
        self._ids = itertools.count()

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(self, prompt, max_tokens, seed=0, cache_salt=None, **fields):
        task = Generate(max_tokens, seed=seed)
        request = Request(next(self._ids), array("i", prompt), task, scope=Scope(cache_salt), **fields)
        self.scheduler.add(request)
        return request.id

    def step(self, step=None, seconds=1):
        """Return how many tokens each request computed."""
        step = step or self.scheduler.schedule()
        self.scheduler.launch(step)
        self.scheduler.commit([(chunk, answer(chunk)) for chunk in step.chunks])
        self.sizer.record(step.rows, step.work, seconds)
        self.computed_tokens += step.rows
        for chunk in step.chunks:
            if not self.scheduler.holds(chunk.sequence):
                self.finished[chunk.sequence.request.id] = chunk.sequence
        return {chunk.sequence.request.id: chunk.rows for chunk in step.chunks}

    def run(self):
        while self.busy:
            self.step()

    def ask(self, prompt, max_tokens=1, **fields):
        request_id = self.submit(prompt, max_tokens, **fields)
        self.run()
        return self.finished.pop(request_id)
