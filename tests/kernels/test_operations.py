"""Each tuned operation against the reference."""

import pytest
import torch

from backends import make_backend
from transom_kernels.geometry import Activation, KVShape, ceil_div
from transom_kernels.paging import LayerPages, PagedRows

REFERENCE = make_backend("reference")


@pytest.fixture(params=[(name, dtype) for name in ("cpu", "triton") for dtype in ("float32", "bfloat16")], ids="-".join)
def backend(request):
    torch.manual_seed(0)
    return make_backend(request.param[0], getattr(torch, request.param[1]))


def random_input(backend, *shape):
    return torch.randn(*shape).to(backend.device, backend.activation_dtype)


def plain(tensor):
    return None if tensor is None else tensor.to("cpu", torch.float32, copy=True)


def assert_close(actual, expected, dtype):
    """Within the rounding of `dtype`, relative to the largest value."""
    tolerance = 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(plain(actual), expected, rtol=0, atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (16, 64), (37, 51), (300, 130), (1000, 640)])
def test_matrices_of_any_size(backend, outputs, inputs):
    weight = torch.randn(outputs, inputs).to(backend.dtype).float()
    matrix = backend.matrix(outputs, inputs, weight.split(7))
    for rows in [*range(1, 10), 16, 73, 200]:
        x = random_input(backend, rows, inputs)
        assert_close(matrix.linear(x), plain(x) @ weight.T, backend.activation_dtype)
    ids = torch.randint(outputs, (9,))
    assert torch.equal(plain(matrix.rows(ids.to(backend.device))), weight[ids])


@pytest.mark.parametrize("shape", [(1, 640), (5, 37), (3, 5376)])
@pytest.mark.parametrize("normed_update", [False, True])
def test_norms(backend, shape, normed_update):
    stream, update = random_input(backend, *shape), random_input(backend, *shape) * 9
    gain, update_gain = torch.randn(2, shape[1], device=backend.device)
    update_gain = update_gain if normed_update else None
    expected_stream = plain(stream)
    assert_close(backend.norm(stream, gain, 0.1), REFERENCE.norm(expected_stream, plain(gain), 0.1), stream.dtype)
    expected = REFERENCE.add_norm(expected_stream, plain(update), plain(update_gain), plain(gain), 0.1)
    assert_close(backend.add_norm(stream, update, update_gain, gain, 0.1), expected, stream.dtype)
    assert_close(stream, expected_stream, stream.dtype)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(("rows", "width", "spread"), [(1, 2048, 2), (4, 37, 1), (3, 1500, 40)])
def test_gated_activations(backend, activation, rows, width, spread):
    x = random_input(backend, rows, 2 * width) * spread
    assert_close(backend.gated(x, activation), REFERENCE.gated(plain(x), activation), x.dtype)


class PagedLayer:
    """One layer's cache, in shuffled pages that start full of NaN."""

    def __init__(self, backend, shape, window, sequences, longest, chunk, page_tokens=32):
        self.backend, self.window, self.lengths = backend, window, [0] * sequences
        slots = ceil_div(window + chunk - 2, page_tokens) + 1 if window else ceil_div(longest, page_tokens)
        layer_elements = page_tokens * shape.token_elements
        arena = backend.arena(sequences * slots, 2 * layer_elements).fill_(torch.nan)
        self.pages = LayerPages(arena, layer_elements, page_tokens, shape)
        self.table = torch.randperm(sequences * slots).view(sequences, slots)

    def write(self, counts, qkv, gains, rotation):
        sequence = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        position = torch.cat([length + torch.arange(n) for length, n in zip(self.lengths, counts, strict=True)])
        self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]
        first = (position - self.window + 1).clamp(min=0) if self.window else position * 0
        device = self.backend.device
        tensors = (t.to(device, torch.int32) for t in (self.table, sequence, position, first, position))
        rows = PagedRows(*tensors, [n for n in counts if n])
        gains = None if gains is None else gains.to(device)
        qkv = qkv.to(device, self.backend.activation_dtype)
        return self.backend.rotate_and_store(qkv, gains, 1e-6, rotation.to(device), self.pages, rows), rows


def random_rotation(rows, width):
    angles = torch.rand(rows, width // 2) * 6
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@pytest.mark.parametrize(
    ("shape", "group", "window", "softcap", "normed"),
    [
        (KVShape(1, 16, 16), 1, 21, None, False),
        (KVShape(2, 24, 40), 3, 37, 2.0, True),
        (KVShape(1, 256, 256), 4, None, None, True),
        (KVShape(1, 512, 512), 2, 50, 5.0, False),
        (KVShape(1, 80, 64), 20, None, 2.0, False),
    ],
)
def test_write_then_attend(backend, shape, group, window, softcap, normed):
    steps = [[40, 3, 1], [40, 1, 1], [33, 0, 17], [1, 1, 1], [30, 1, 0], [1, 0, 0]]
    actual, expected = (PagedLayer(b, shape, window, 3, 150, 40) for b in (backend, REFERENCE))
    gains = 1 + torch.randn(2, shape.key_width) / 4 if normed else None
    scale = shape.key_width**-0.5
    for counts in steps:
        width = shape.heads * ((group + 1) * shape.key_width + shape.value_width)
        qkv = torch.randn(sum(counts), width).to(backend.dtype).float()
        rotation = random_rotation(len(qkv), shape.key_width)
        (q, rows), (expected_q, expected_rows) = (
            layer.write(counts, qkv, gains, rotation) for layer in (actual, expected)
        )
        assert_close(q, expected_q, backend.activation_dtype)
        wanted = REFERENCE.attend(expected_q, expected.pages, expected_rows, scale, softcap)
        assert_close(backend.attend(q, actual.pages, rows, scale, softcap), wanted, backend.dtype)


def test_rows_may_see_ahead_and_be_fewer_than_those_written(backend):
    shape, qkv, rotation = KVShape(1, 32, 32), torch.randn(140, 128).to(backend.dtype).float(), random_rotation(140, 32)
    results = []
    for b in (backend, REFERENCE):
        layer = PagedLayer(b, shape, None, 1, 140, 140)
        q, rows = layer.write([140], qkv, None, rotation)
        first, last = torch.tensor([[130, 0, 7], [139, 20, 135]], dtype=torch.int32, device=b.device)
        chosen = PagedRows(rows.table, rows.sequence[:3], rows.position[:3], first, last, [3])
        results.append(b.attend(q[:3], layer.pages, chosen, 0.2, None))
    assert_close(*results, backend.dtype)


def test_cpu_attention_does_not_depend_on_chunking():
    backend, shape = make_backend("cpu", torch.bfloat16), KVShape(1, 64, 64)
    qkv, rotation = torch.randn(400, 6 * 64), random_rotation(400, 64)
    results = []
    for chunk in (400, 37, 1):
        layer, outputs = PagedLayer(backend, shape, 200, 1, 400, chunk), []
        for x, turn in zip(qkv.split(chunk), rotation.split(chunk), strict=True):
            q, rows = layer.write([len(x)], x, None, turn)
            outputs.append(backend.attend(q, layer.pages, rows, 0.1, 30.0))
        results.append(torch.cat(outputs))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])
