"""What every protocol shares: from prompts and parameters to a generation."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from transom.admission import Admission
from transom.errors import RequestError, TransomError
from transom.params import SamplingParams
from transom.prompts import Prompt, PromptEncoder
from transom.status import EngineInfo
from transom.text.chat import Chat
from transom.text.reply import Reply
from transom_server.engine_client import EngineClient, EngineDownError
from transom_server.generation import Generation
from transom_server.metrics import Metrics
from transom_server.options import ServerOptions

T = TypeVar("T")
Input = str | Sequence[int] | Chat

SHUTTING_DOWN = "The server is shutting down."
MAX_CHOICES = 4096  # prompts times n
_LARGE_BODY_BYTES = 256 << 10


class QueueFullError(TransomError):
    pass


class UnknownModelError(RequestError):
    pass


class Service:
    def __init__(
        self,
        model_name: str,
        options: ServerOptions,
        engine: EngineClient,
        info: EngineInfo,
        encoder: PromptEncoder,
        admission: Admission,
    ) -> None:
        self.model_name, self.options, self.engine = model_name, options, engine
        self.info, self.encoder, self.admission = info, encoder, admission
        self.metrics = Metrics(model_name, engine, info, options.vllm_metrics)
        self.draining = False
        self.created = int(time.time())
        # Large texts take turns, so that they use bounded memory and never hold up small ones.
        self._small_jobs, self._large_jobs = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        # Nor do images, which wait on other hosts, or grammars, whose cost their size does not show.
        self._image_jobs, self._grammar_jobs = ThreadPoolExecutor(4), ThreadPoolExecutor(2)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = f"The model {name[:200]!r} does not exist. This server serves: {self.model_name}."
            raise UnknownModelError(message, "model", "model_not_found")

    def check_health(self) -> None:
        if self.engine.failure:
            raise EngineDownError(self.engine.failure)
        if self.draining:
            raise EngineDownError(SHUTTING_DOWN)

    async def off_loop(self, job: Callable[[], T], body_bytes: int) -> T:
        pool = self._large_jobs if body_bytes > _LARGE_BODY_BYTES else self._small_jobs
        return await asyncio.get_running_loop().run_in_executor(pool, job)

    async def encoding(self, job: Callable[[], T], given: Input, body_bytes: int, has_grammar: bool = False) -> T:
        """Run a job that encodes `given`."""
        if isinstance(given, Chat) and given.has_images:
            return await asyncio.wrap_future(self._image_jobs.submit(job))
        if has_grammar and body_bytes <= _LARGE_BODY_BYTES:
            return await asyncio.wrap_future(self._grammar_jobs.submit(job))
        return await self.off_loop(job, body_bytes)

    async def generate(
        self, inputs: Sequence[Input], params: SamplingParams, body_bytes: int, add_bos: bool = True
    ) -> Generation:
        """Raises before any work is queued. The caller must close the result."""
        arrived_at = time.monotonic()
        if len(inputs) * params.n > MAX_CHOICES:
            raise RequestError(f"A request may ask for at most {MAX_CHOICES} choices (prompts times n).", "prompt")

        def prepare() -> tuple[list[Prompt], list[Reply]]:
            prompts, replies = [], []
            for each in inputs:
                prompts.append(self.encoder.encode(each, add_bos))
                replies += self.admission.replies(prompts[-1], params)
            return prompts, replies

        self._check_room()
        first = inputs[0]
        has_grammar = params.structured_outputs is not None or (isinstance(first, Chat) and bool(first.toolbox.tools))
        generation = Generation(
            *await self.encoding(prepare, first, body_bytes, has_grammar), self.engine, self.metrics
        )
        self._check_room()
        generation.start(arrived_at)
        return generation

    def _check_room(self) -> None:
        self.check_health()
        if self.engine.waiting >= self.options.max_num_queued_reqs:
            raise QueueFullError("The queue is full; try again shortly.")
