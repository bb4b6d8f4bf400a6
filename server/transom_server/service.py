"""What every protocol shares: from prompts and parameters to a generation."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from transom.errors import RequestError
from transom.frontend.chat import Chat
from transom.frontend.claims import MemoryBudget
from transom.frontend.grammar_compiler import MOST_WAITING, needs_grammar
from transom.frontend.prompts import Prompt, PromptEncoder
from transom.frontend.reply import Reply
from transom.frontend.requests import RequestBuilder
from transom.params import SamplingParams
from transom.protocol.status import EngineInfo
from transom_server.engine_client import EngineClient, EngineDownError
from transom_server.exchange import Exchange
from transom_server.generation import Generation
from transom_server.journal import Journal
from transom_server.metrics import Metrics
from transom_server.options import ServerOptions
from transom_server.reasons import SHUTTING_DOWN, QueueFullError
from transom_server.reclaiming import Reclaimer

if TYPE_CHECKING:
    from transom_server.tracing import Tracing

T = TypeVar("T")
Input = str | Sequence[int] | Chat

MAX_CHOICES = 4096  # prompts times n
_LARGE_BODY_BYTES = 256 << 10
_RENDERING_COPIES = 4  # of a chat's text: guarded, joined, rendered and finished
_ECHOED_TOKEN_BYTES = 64
_ECHOED_CHARACTER_BYTES = 12  # escaped, in a choice's JSON and again in the body's


class UnknownModelError(RequestError):
    pass


class Service:
    """What the routes work with. It owns the threads that keep slow work off the event loop, and the memory budget."""

    def __init__(
        self,
        *,
        model_name: str,
        options: ServerOptions,
        engine: EngineClient,
        info: EngineInfo,
        encoder: PromptEncoder,
        requests: RequestBuilder,
        tracing: "Tracing | None" = None,
    ) -> None:
        self.model_name = model_name
        self.options = options
        self.engine = engine
        self.info = info
        self.encoder = encoder
        self.requests = requests
        self.memory = MemoryBudget(options.max_request_memory_bytes)
        self.reclaimer = Reclaimer(engine)
        workers = {
            "worker": encoder.grammars.quick,
            "large_grammar_worker": encoder.grammars.thorough,
            "image_worker": encoder.images.worker,
        }
        self.metrics = Metrics(model_name, engine, info, self.memory, workers, options.vllm_metrics)
        self.tracing = tracing
        self.journal = Journal(model_name, self.metrics, tracing)
        self.draining = False
        self.created = int(time.time())
        # Large texts take turns, so that they use bounded memory and never hold up small ones.
        self._small_jobs = ThreadPoolExecutor(2)
        self._large_jobs = ThreadPoolExecutor(1)
        # These mostly wait, for other hosts and for workers. Large grammars can never take every thread.
        self._image_jobs = ThreadPoolExecutor(8)
        self._grammar_jobs = ThreadPoolExecutor(2 * MOST_WAITING)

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

    async def encoding(self, job: Callable[[], T], given: Input, exchange: Exchange) -> T:
        """Run a job that encodes `given`."""
        if not isinstance(given, Chat):
            return await self.off_loop(job, len(exchange.body))

        def rendering() -> T:
            url_bytes = sum(len(image.url) for message in given.messages for image in message.images)
            text_bytes = exchange.parsed_bytes * max(0, 1 - url_bytes / len(exchange.body))
            with exchange.claim.borrowing(int(_RENDERING_COPIES * text_bytes), "rendering its chat"):
                return job()

        if given.has_images:
            return await asyncio.wrap_future(self._image_jobs.submit(rendering))
        return await self.off_loop(rendering, len(exchange.body))

    async def generate(
        self,
        inputs: Sequence[Input],
        params: SamplingParams,
        exchange: Exchange,
        *,
        add_bos: bool = True,
        echoes: int = 0,
    ) -> Generation:
        """Raises before any work is done. The reply will hold `echoes` copies of each prompt."""
        if len(inputs) * params.n > MAX_CHOICES:
            raise RequestError(f"A request may ask for at most {MAX_CHOICES} choices (prompts times n).", "prompt")
        claim = exchange.claim
        prompts: list[Prompt] = []
        build = functools.partial(self.requests.replies, prompts, params, claim)

        def encode() -> list[Reply] | None:
            """The replies too, unless they must wait for a grammar."""
            for each in inputs:
                prompt = self.requests.checked(self.encoder.encode(each, add_bos, claim), params, claim)
                echoed = len(prompt.token_ids) * _ECHOED_TOKEN_BYTES + len(prompt.text or "") * _ECHOED_CHARACTER_BYTES
                claim.add(echoes * echoed, "its prompts in the reply")
                prompts.append(prompt)
            return None if needs_grammar(params, prompts[0].turn) else build()

        self._check_room()
        replies = await self.encoding(encode, inputs[0], exchange)
        if replies is None:
            replies = await asyncio.wrap_future(self._grammar_jobs.submit(build))
        self._check_room()
        generation = Generation(
            prompts=prompts,
            replies=replies,
            claim=claim,
            record=exchange.record,
            engine=self.engine,
            metrics=self.metrics,
        )
        exchange.generation = generation
        generation.start()
        if self.options.queue_timeout:  # no status is sent meanwhile, so that a stream too is refused by one
            await generation.refuse_unless_started(self.options.queue_timeout)
        return generation

    def _check_room(self) -> None:
        self.check_health()
        if self.engine.waiting >= self.options.max_num_queued_reqs:
            raise QueueFullError("The queue is full; try again shortly.")
