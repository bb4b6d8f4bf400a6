"""Attention's speed, beside torch's own kernels."""

# The test suite's modules have no types.
# mypy: disable-error-code="import-not-found"

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from attention_checks import PagedLayer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from gpu_check.clock import copy_bandwidth, seconds_for
from gpu_check.workers import Figure
from transom.description.spec import LayerSpec
from transom_kernels.backend import Backend
from transom_kernels.geometry import BLOCK_TOKENS

_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class Sizes(NamedTuple):
    sequences: int = 32
    contexts: tuple[int, ...] = (8192, 32768)
    flat_contexts: tuple[int, ...] = (2048, 8192, 32768, 131072)
    prompt: int = 8192


class Step:
    """The last `count` rows of sequences of one length, over random pages."""

    def __init__(self, backend: Backend, spec: LayerSpec, sequences: int, length: int, count: int) -> None:
        self._backend = backend
        self._length = length
        self.scale = spec.kv.key_width**-0.5
        self.seen = min(length, spec.window + count - 1) if spec.window else length
        layer = PagedLayer(backend, spec.kv, spec.window, sequences, length, count, layers=1)
        layer.pages.arena.normal_()
        layer.lengths = [length - count] * sequences
        self._pages = layer.pages
        self._rows = layer.next_rows([count] * sequences)
        self.q = torch.randn(sequences * count, spec.query_heads, spec.kv.query_width).to(layer.pages.arena)

    def timed(self) -> tuple[Tensor, float]:
        attend = functools.partial(self._backend.attend, self.q, self._pages, self._rows, self.scale, None)
        result, replay = self._backend.record(attend)
        return result, seconds_for(replay, self.q.device)

    def gathered(self) -> tuple[Tensor, ...]:
        """Keys and values as `[sequences, heads, tokens, width]`. A K=V layer's values stand in for its full keys."""
        arena = self._pages.arena
        strides = self._pages.strides
        shape = self._pages.shape
        table = self._rows.table
        starts = torch.arange(self._length - self.seen, self._length, BLOCK_TOKENS, device=arena.device)
        pages = table[:, None, starts // strides.page_tokens % table.shape[1]]
        blocks = starts % strides.page_tokens // BLOCK_TOKENS
        heads = torch.arange(shape.heads, device=arena.device)
        sizes = (len(arena), strides.page_tokens // BLOCK_TOKENS, shape.heads, BLOCK_TOKENS, shape.value_width)
        steps = (strides.page, strides.block, strides.head, shape.value_width, 1)
        offsets = (strides.values_offset if shape.rotated else 0, strides.values_offset)
        return tuple(arena.as_strided(sizes, steps, at)[pages, blocks, heads[:, None]].flatten(2, 3) for at in offsets)


def _rivals(
    q: Tensor, k: Tensor, v: Tensor, scale: float, sdpa: dict[str, Any], flex: dict[str, Any]
) -> dict[str, float]:
    """The seconds that each of torch's fused kernels takes, if it can run this shape."""

    def with_sdpa(kernel: SDPBackend) -> Tensor:
        with sdpa_kernel(kernel):
            return scaled_dot_product_attention(q, k, v, scale=scale, **sdpa)

    torch.compiler.reset()  # after a few shapes, it would fall back to unfused code
    compiled = torch.compile(flex_attention, dynamic=False) if q.is_cuda else flex_attention
    calls: dict[str, Callable[[], object]] = {
        **{f"SDPA {kernel.name.split('_')[0].lower()}": functools.partial(with_sdpa, kernel) for kernel in _FUSED},
        "FlexAttention": lambda: compiled(q, k, v, scale=scale, **flex),
    }
    times = {}
    for name, call in calls.items():
        try:
            times[name] = seconds_for(call, q.device)
        except Exception:  # each has its own way to refuse a shape
            times[name] = torch.inf
    return times


def _listed(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {f'{s * 1e6:,.0f} µs' if s < torch.inf else 'cannot run'}" for name, s in times.items())


def decode(backend: Backend, name: str, spec: LayerSpec, sizes: Sizes) -> Iterator[Figure]:
    for length in sizes.contexts:
        step = Step(backend, spec, sizes.sequences, length, 1)
        what = f"Decode attention, {name}, {length:,} tokens"
        result, seconds = step.timed()
        rate = sizes.sequences * step.seen * spec.kv.token_elements(result.itemsize) * result.itemsize / seconds
        share = rate / copy_bandwidth(backend.device)
        yield Figure(
            what, f"{seconds * 1e6:,.0f} µs, {rate / 1e9:,.0f} GB/s, {share:.0%} of copy", "85%", share >= 0.85
        )

        k, v = step.gathered()
        q = step.q[:, :, : spec.kv.key_width].unflatten(1, (spec.kv.heads, -1)).contiguous()  # a group as the rows
        if not spec.kv.rotated:
            expected = scaled_dot_product_attention(q[-1:].float(), k[-1:].float(), v[-1:].float(), scale=step.scale)
            torch.testing.assert_close(result[-1].float(), expected.flatten(), rtol=0, atol=float(expected.max()) / 50)
        times = {"gathering": seconds_for(step.gathered, backend.device)} | _rivals(q, k, v, step.scale, {}, {})
        yield Figure("The same pages, gathered for torch", _listed(times))
        del step, k, v


def flatness(backend: Backend, name: str, spec: LayerSpec, sizes: Sizes) -> Iterator[Figure]:
    times = {f"{n:,}:": Step(backend, spec, sizes.sequences, n, 1).timed()[1] for n in sizes.flat_contexts}
    spread = max(times.values()) / min(times.values()) - 1
    yield Figure(f"Decode time by context, {name}", f"{_listed(times)}; {spread:.1%} apart", "5%", spread <= 0.05)


def prefill(backend: Backend, name: str, spec: LayerSpec, sizes: Sizes) -> Iterator[Figure]:
    length = sizes.prompt
    window = spec.window or sizes.prompt
    step = Step(backend, spec, 1, length, length)
    _, seconds = step.timed()

    def visible(_sequence: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window)

    k, v = (x.repeat_interleave(spec.query_heads // spec.kv.heads, dim=1) for x in step.gathered())
    q = step.q[None, :, :, : spec.kv.key_width].transpose(1, 2).contiguous()
    position = torch.arange(length, device=q.device)
    sdpa: dict[str, Any] = (
        {"attn_mask": visible(0, 0, position[:, None], position)} if spec.window else {"is_causal": True}
    )
    flex = {"block_mask": create_block_mask(visible, None, None, length, length, device=q.device)}
    times = _rivals(q, k, v, step.scale, sdpa, flex)
    met = seconds <= min(times.values()) if min(times.values()) < torch.inf else None
    yield Figure(f"Prefill attention, {name}, {length:,} tokens", f"{seconds * 1e6:,.0f} µs", _listed(times), met)
