"""The server under test, and what one streamed request to it measured."""

import contextlib
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from transom.errors import TransomError

Body = dict[str, Any]

_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}  # a logged request may say otherwise
_TOKEN_FIELDS = ("reasoning", "reasoning_content", "tool_calls")  # of a delta, besides its text


@dataclass
class Measurement:
    """What one request showed."""

    sent_at: float
    arrivals: list[float] = field(default_factory=list)  # of each chunk that carried a token
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    failure: str | None = None  # a short cause, for counting
    detail: str = ""  # the server's own words


class Target:
    """The server under test."""

    def __init__(self, session: aiohttp.ClientSession, url: str, fields: Mapping[str, Any]) -> None:
        self.url = url
        self.fields = dict(fields)  # added to each request; None removes a field
        self._session = session

    async def get(self, path: str) -> str | None:
        try:
            async with self._session.get(self.url + path, timeout=aiohttp.ClientTimeout(total=10)) as response:
                return (await response.read()).decode(errors="replace") if response.ok else None
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def first_model(self) -> str | None:
        try:
            return str(json.loads(await self.get("/v1/models") or "")["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            return None

    async def send(self, body: Body, sample: Measurement | None = None) -> Measurement:
        """A body with `messages` goes to chat, and any other to completions."""
        sample = sample or Measurement(time.perf_counter())
        fields = {"ignore_eos": True} | body | _STREAMING | self.fields
        sent = {key: value for key, value in fields.items() if value is not None}
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        try:
            async with self._session.post(self.url + path, json=sent, allow_redirects=False) as response:
                if response.status == 200:
                    await _read_stream(response, sample)
                else:
                    sample.failure = f"HTTP {response.status}"
                    sample.detail = await response.text(errors="replace")
        except TimeoutError:
            sample.failure = "timeout"
        except (aiohttp.ClientError, OSError) as error:
            sample.failure = "connection"
            sample.detail = str(error)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            sample.failure = "malformed stream"
            sample.detail = repr(error)
        return sample


async def _read_stream(response: aiohttp.ClientResponse, sample: Measurement) -> None:
    finished = False
    usage = None
    async for line in response.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        now = time.perf_counter()
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            sample.failure = "error in stream"
            sample.detail = json.dumps(chunk["error"])
            return
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            finished = finished or bool(choice.get("finish_reason"))
            # Some servers open with a bare role, or close with a bare finish reason. Neither is a token.
            bare = not (text or any(map(delta.get, _TOKEN_FIELDS)))
            if not (bare and (bool(sample.arrivals) if finished else "role" in delta)):
                sample.arrivals.append(now)
                sample.text += text
    if not (finished and usage):
        sample.failure = "no usage" if finished else "cut off"
        return
    sample.prompt_tokens = int(usage["prompt_tokens"])
    sample.output_tokens = int(usage["completion_tokens"])
    sample.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


@contextlib.asynccontextmanager
async def connect(
    url: str, fields: Mapping[str, Any], api_key: str | None = None, timeout: float | None = None
) -> AsyncIterator[Target]:
    base = re.sub(r"/v1(/chat)?(/completions)?$", "", url.rstrip("/"))
    if "://" in base and not base.startswith(("http://", "https://")):
        raise TransomError(f"{url} is not an HTTP address.")
    async with aiohttp.ClientSession(
        # A connection for each request: llama-server drops them after a stream, which would count as failures.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        read_bufsize=1 << 20,
    ) as session:
        yield Target(session, base if "://" in base else f"http://{base}", fields)
