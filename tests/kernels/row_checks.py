"""Norms, activations and routing against the reference."""

import torch
from comparing import REFERENCE, Checks, assert_close, plain, random_input

from transom_kernels.geometry import GELU_TANH, SILU, Activation

CHECKS = Checks()


@CHECKS.cases(one=(1, 640, True, 1.0), odd=(5, 37, False, 0.7), wide=(3, 5376, True, 1.3), none=(0, 640, True, 1.0))
def norms(backend, rows, width, normed_update, scale):
    stream, update = random_input(backend, rows, width), random_input(backend, rows, width) * 9
    gain, update_gain = (torch.randn(width).to(backend.device) for _ in range(2))
    update_gain = update_gain if normed_update else None
    expected_stream = plain(stream)
    assert_close(backend.norm(stream, gain, 0.1), REFERENCE.norm(expected_stream, plain(gain), 0.1), stream.dtype)
    expected = REFERENCE.add_norm(expected_stream, plain(update), plain(update_gain), plain(gain), 0.1, scale)
    assert_close(backend.add_norm(stream, update, update_gain, gain, 0.1, scale), expected, stream.dtype)
    assert_close(stream, expected_stream, stream.dtype)


@CHECKS.cases(gelu=(GELU_TANH,), silu=(SILU,), clamped=(Activation(1.702, limit=7.0, up_offset=1.0),))
def gated(backend, activation):
    for rows, width, spread in [(1, 2048, 2), (4, 37, 1), (3, 1500, 40), (2, 8200, 1), (0, 37, 1)]:
        x = random_input(backend, rows, 2 * width) * spread
        expected = REFERENCE.gated(plain(x), activation)
        assert_close(backend.gated(x, activation), expected, x.dtype)
        gate, up = (half.contiguous() for half in x.chunk(2, dim=1))
        assert_close(backend.gated(gate, activation, up), expected, x.dtype)


@CHECKS.cases(scaled=(11, 128, 8, True), odd=(3, 6, 3, False), single=(1, 5, 1, True), none=(0, 6, 3, False))
def route_and_mix(backend, rows, experts, choices, scaled):
    scores = torch.rand(rows, experts).argsort(dim=1) / 8 - 9  # no ties, whose order is not defined
    scales = torch.rand(experts).to(backend.device) if scaled else None
    chosen, shares = backend.route(scores.to(backend.device, backend.activation_dtype), choices, scales)
    expected_chosen, expected_shares = REFERENCE.route(scores, choices, plain(scales))
    torch.testing.assert_close(chosen.cpu(), expected_chosen)
    assert_close(shares, expected_shares, torch.float32)
    y = random_input(backend, rows * choices, 1100)
    assert_close(backend.mix(y, shares), REFERENCE.mix(plain(y), expected_shares), y.dtype)


@CHECKS.cases()
def rows_that_are_not_finite_go_to_experts_that_exist(backend):
    scores = random_input(backend, 3, 6)
    scores[0], scores[1] = torch.nan, -torch.inf
    chosen, shares = backend.route(scores, 3, None)
    assert set(chosen.flatten().tolist()) <= set(range(6))
    assert shares.isfinite().all(dim=1).tolist() == [False, False, True]


@CHECKS.cases(one=(1,), many=(70,), none=(0,))
def hstack(backend, rows):
    parts = [random_input(backend, rows, width) for width in (300, 7, 64)]
    assert torch.equal(backend.hstack(parts), torch.hstack(parts))
