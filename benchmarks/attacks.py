"""Requests that push each of the server's limits, for `hostile.py`."""

import base64
import io
import json
from typing import Any, NamedTuple

import PIL.Image

_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"


class Attack(NamedTuple):
    """Clients that each send these bytes, wait for the answer or for `patience` seconds, hang up and start again."""

    name: str
    clients: int
    sent: bytes
    patience: float = 20


def _head(method: str, path: str, length: int) -> bytes:
    fields = f"Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return f"{method} {path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def _post(path: str, encoding: str = "utf-8", **fields: Any) -> bytes:
    body = json.dumps(fields, ensure_ascii=False).encode(encoding)
    return _head("POST", path, len(body)) + body


def _constrained(structured_outputs: dict[str, Any], **fields: Any) -> bytes:
    fields = {"prompt": "the the the the", "max_tokens": 2000, **fields}
    return _post(_COMPLETIONS, structured_outputs=structured_outputs, **fields)


def _chat(content: Any) -> bytes:
    return _post(_CHAT, messages=[{"role": "user", "content": content}], max_tokens=4)


def _images(mode: str, side: int, count: int) -> bytes:
    file = io.BytesIO()
    PIL.Image.new(mode, (side, side)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return _chat([{"type": "image_url", "image_url": {"url": url}}] * count)


def attacks() -> list[Attack]:
    chain = "\n".join(["root ::= r0", *(f'r{n} ::= "a" r{n + 1}' for n in range(8000)), 'r8000 ::= "b"'])
    large_schema = {"enum": [f"value number {n}" for n in range(45_000)]}
    slow_schema = {"type": "object", "patternProperties": {f"^a{n}b$": {} for n in range(5000)}}
    crashing = 'start: %json {"const": -9223372036854775808}'
    many_states = "(?s:.)*[a-m](?s:.){60}"
    scored: dict[str, Any] = {"prompt": [2] * 2000, "echo": True, "logprobs": 20, "max_tokens": 1}
    return [
        Attack("a grammar that crashes", 1, _constrained({"grammar": crashing})),
        Attack("an ambiguous grammar", 1, _constrained({"grammar": "start: e\ne: e e e | e e | /./"}, n=4)),
        Attack("a regex of many states", 1, _constrained({"regex": many_states}, n=8)),
        Attack("4,096 prompts, a 1 MB schema", 1, _constrained({"json": large_schema}, prompt=[[2]] * 4096)),
        Attack("a chain of 8,000 rules", 1, _constrained({"grammar": chain}), patience=0.3),
        Attack("a slow schema", 2, _constrained({"json": slow_schema})),
        Attack("four 8192 x 8192 PNGs", 1, _images("RGBA", 8192, 4)),
        Attack("32 one-pixel images", 100, _images("RGB", 1, 32)),
        Attack("scores, 128 times over", 1, _post(_COMPLETIONS, n=128, **scored)),
        Attack("scores, 4 times over", 1, _post(_COMPLETIONS, n=4, **scored)),
        Attack("unfinished bodies on /health", 30, _head("GET", "/health", 32 << 20) + bytes(30 << 20)),
        Attack("unfinished bodies", 30, _head("POST", _COMPLETIONS, 32 << 20) + bytes(30 << 20)),
        Attack("a 100 MiB header", 1, b"GET /health HTTP/1.1\r\nX: " + b"a" * (100 << 20)),
        Attack("half-sent requests", 2000, b"POST /v1/completions HTTP/1.1\r\nX: " + b"a" * 1000, patience=60),
        Attack("a UTF-16 body", 1, _post(_COMPLETIONS, "utf-16", prompt='"', user=[[]] * 1_000_000)),
        Attack("1.9 million biases", 1, _post(_COMPLETIONS, prompt="a", logit_bias=dict.fromkeys(range(1_900_000), 1))),
        Attack("1.9 million token ids", 1, _post(_COMPLETIONS, prompt=[1000] * 1_900_000)),
        Attack("a million emoji", 1, _post("/tokenize", prompt="🙂" * 1_000_000)),
        Attack("30 MB of special tokens", 1, _chat("<eos>" * 6_000_000)),
    ]
