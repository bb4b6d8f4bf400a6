"""Cache writes and attention against the reference."""

from typing import NamedTuple

import torch
from comparing import REFERENCE, Checks, assert_close, plain, rounding

from transom_kernels.geometry import HeadNorms, KVShape, ceil_div
from transom_kernels.paging import LayerPages, PagedRows

CHECKS = Checks()
FP8 = torch.float8_e4m3fn


class PagedLayer:
    """One layer's cache, in shuffled pages that start full of NaN. They come after `unused_pages` others."""

    def __init__(
        self, backend, shape, window, sequences, longest, chunk, cache=None, page_tokens=32, unused_pages=0, layers=2
    ):
        self.backend, self.window, self.lengths = backend, window, [0] * sequences
        slots = ceil_div(window + chunk - 2, page_tokens) + 1 if window else ceil_div(longest, page_tokens)
        dtype = cache or backend.dtype
        layer_elements = page_tokens * shape.token_elements(dtype.itemsize)
        arena = backend.arena(unused_pages + sequences * slots, layers * layer_elements, dtype)
        arena[unused_pages:].view(torch.uint8).fill_(255)
        self.pages = LayerPages(arena, (layers - 1) * layer_elements, page_tokens, shape)
        self.table = unused_pages + torch.randperm(sequences * slots).view(sequences, slots)

    def next_rows(self, counts):
        sequence = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        position = torch.cat([length + torch.arange(n) for length, n in zip(self.lengths, counts, strict=True)])
        self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]
        first = (position - self.window + 1).clamp(min=0) if self.window else position * 0
        tensors = (t.to(self.backend.device, torch.int32) for t in (self.table, sequence, position, first, position))
        return PagedRows(*tensors, [n for n in counts if n])

    def rotate(self, qkv, norms, rotation, rows):
        device = self.backend.device
        norms = norms and norms._replace(gains=norms.gains.to(device))
        qkv = qkv.to(device, self.backend.activation_dtype)
        return self.backend.rotate_and_store(qkv, norms, rotation.to(device), self.pages, rows)

    def write(self, counts, qkv, norms, rotation):
        rows = self.next_rows(counts)
        return self.rotate(qkv, norms, rotation, rows), rows


def random_rotation(rows, shape):
    angles = torch.rand(rows, shape.key_width // 2) * 6
    angles[:, shape.cached_key_width // 2 :] = 0
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Case(NamedTuple):
    shape: KVShape
    group: int
    window: int | None = None
    softcap: float | None = None
    normed: str = ""  # which of q, k and v
    sinks: bool = False
    cache: torch.dtype | None = None
    # Prefill, mixed, idle sequences, decode, draft checks and no rows at all.
    steps: tuple = ((40, 3, 1), (40, 1, 0), (33, 0, 17), (1, 1, 1), (4, 2, 0), (0, 0, 0), (30, 0, 0), (1, 0, 0))


_FEW = ((24, 1), (19, 3), (1, 1))
CASES = {
    "narrow": Case(KVShape(1, 16, 16), 1, 21),
    "uneven": Case(KVShape(2, 24, 40), 3, 37, 2.0, "qkv", sinks=True),
    "global": Case(KVShape(1, 256, 256), 4, normed="qk", steps=((35, 1), (1, 1))),
    "widest": Case(KVShape(1, 512, 512), 2, 30, 5.0, steps=_FEW),
    "large_group": Case(KVShape(1, 80, 64), 20, softcap=2.0, steps=((9, 1), (1, 2))),
    "split_with_sinks": Case(KVShape(1, 64, 64), 1, sinks=True, steps=((300, 2), (1, 1), (3, 1))),
    "k_is_v": Case(KVShape(1, 512, 512, 128), 2, normed="qkv", steps=_FEW),
    "small_k_is_v": Case(KVShape(2, 40, 40, 10), 2, normed="qkv", steps=_FEW),
    "int8": Case(KVShape(2, 24, 40), 2, 37, 2.0, "qk", sinks=True, cache=torch.int8, steps=_FEW),
    "fp8": Case(KVShape(2, 128, 128), 2, 21, cache=FP8, steps=_FEW),
    "int8_k_is_v": Case(KVShape(1, 64, 64, 16), 4, normed="qkv", cache=torch.int8, steps=_FEW),
    "fp8_k_is_v": Case(KVShape(2, 40, 40, 10), 2, normed="qkv", cache=FP8, steps=_FEW),
}


@CHECKS.cases(**{name: (case,) for name, case in CASES.items()})
def write_then_attend(backend, case, unused_pages=0):
    shape, counts = case.shape, torch.tensor(case.steps)
    sizes = (shape, case.window, counts.shape[1], int(counts.sum(dim=0).max()), int(counts.max()), case.cache)
    actual, expected = PagedLayer(backend, *sizes, unused_pages=unused_pages), PagedLayer(REFERENCE, *sizes)
    norms = HeadNorms(1 + torch.randn(2, shape.key_width) / 4, 1e-6, "v" in case.normed) if case.normed else None
    sinks = torch.randn(shape.heads * case.group).to(backend.device) * 3 if case.sinks else None
    query_columns, scale = shape.heads * case.group * shape.key_width, shape.key_width**-0.5
    for step in case.steps:
        qkv = torch.randn(sum(step), query_columns + shape.projected_width).to(backend.dtype).float()
        rotation = random_rotation(len(qkv), shape)
        (q, rows), (wanted_q, wanted_rows) = (layer.write(step, qkv, norms, rotation) for layer in (actual, expected))
        assert_close(q, wanted_q, backend.activation_dtype)
        wanted = REFERENCE.attend(wanted_q, expected.pages, wanted_rows, scale, case.softcap, plain(sinks))
        mixed = backend.attend(q, actual.pages, rows, scale, case.softcap, sinks)
        if case.cache and len(qkv):
            # A rare element lies so near the middle of two codes that back ends round it differently.
            error = (plain(mixed) - wanted).abs()
            assert (error > rounding(wanted, backend.dtype)).float().mean() <= 0.005
            assert error.max() <= wanted.abs().max() / 128
        else:
            assert_close(mixed, wanted, backend.dtype)


@CHECKS.cases(plain=(KVShape(2, 24, 40),), k_is_v=(KVShape(2, 40, 40, 10),))
def sharing_layers_write_nothing(backend, shape):
    queries = torch.randn(5, 4 * shape.key_width).to(backend.dtype).float()
    inputs = queries, HeadNorms(torch.randn(2, shape.key_width), 1e-6, True), random_rotation(5, shape), None
    actual, expected = (PagedLayer(b, shape, None, 1, 32, 32) for b in (backend, REFERENCE))
    assert_close(actual.rotate(*inputs), expected.rotate(*inputs), backend.activation_dtype)
    assert (actual.pages.arena.view(torch.uint8) == 255).all()


@CHECKS.cases(few=(1,), many=(7,))
def rows_may_see_ahead_and_be_fewer_than_those_written(backend, repeats):
    shape, count = KVShape(1, 32, 32), 3 * repeats
    qkv, rotation = torch.randn(140, 128).to(backend.dtype).float(), random_rotation(140, shape)
    results = []
    for b in (backend, REFERENCE):
        layer = PagedLayer(b, shape, None, 1, 140, 140)
        q, rows = layer.write([140], qkv, None, rotation)
        first, last = (torch.tensor(ends * repeats).int().to(b.device) for ends in ([130, 0, 7], [139, 20, 135]))
        chosen = PagedRows(rows.table, rows.sequence[:count], rows.position[:count], first, last, [count])
        results.append(b.attend(q[:count], layer.pages, chosen, 0.2, None))
    assert_close(*results, backend.dtype)
