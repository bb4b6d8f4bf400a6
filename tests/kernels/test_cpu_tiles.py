"""What is special to the CPU's product: how inputs are rounded, and code for chips other than this one."""

import dataclasses

import pytest
import torch
from matrix_checks import FORMATS, random_weight

from backends import make_backend, rounded_to_int8
from transom_kernels.cpu.chip import HOST, Chip
from transom_kernels.cpu.inputs import input_format
from transom_kernels.cpu.integer_tile import integer_tile
from transom_kernels.cpu.matrix import PackedMatrix, Workspace
from transom_kernels.cpu.memory import Slabs
from transom_kernels.cpu.panels import Packing
from transom_kernels.cpu.tape import Tape
from transom_kernels.cpu.tile import float_tile
from transom_kernels.quantised import INT8, Format, dense, quantise

X86 = "x86_64-unknown-linux-gnu"
ARM = "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw"
CHIPS = {
    "sse2": Chip(triple=X86, name="x86-64", features=""),
    "avx2": Chip(triple=X86, name="haswell", features=AVX2),
    "avx_vnni": Chip(triple=X86, name="haswell", features=AVX2 + ",+avxvnni"),
    "avx512": Chip(triple=X86, name="skylake-avx512", features=AVX512),
    "avx512_vnni": Chip(triple=X86, name="cascadelake", features=AVX512 + ",+avx512vnni"),
    "zen4": Chip(triple=X86, name="znver4", features=AVX512 + ",+avx512vnni,+avx512bf16,+sse4a"),
    "neon": Chip(triple=ARM, name="generic", features=""),
    "sdot": Chip(triple=ARM, name="generic", features="+dotprod"),
}
INTEGER_FORMATS = {name: form for name, form in FORMATS.items() if not form.floating}
INTEGER_FORMATS |= {
    "q5_0": Format(5, 32, torch.float16),
    "q5_k": Format(5, 256, torch.float16, group=32, offsets=True),
    "zero_points": Format(8, 0, torch.float32, offsets=True),
}


def runs_here(chip):
    return chip.is_arm == HOST.is_arm and all(HOST.has(feature[1:]) for feature in chip.features.split(",") if feature)


RUNNABLE = [name for name, chip in CHIPS.items() if runs_here(chip) and name != "zen4"]  # which has no other dot


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return make_backend("cpu", torch.bfloat16)


def matrix_for(chip, weight):
    inputs = dense(weight).shape[1]
    return PackedMatrix(len(weight), inputs, [weight], torch.bfloat16, Workspace(Slabs(), Tape(), chip))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
@pytest.mark.parametrize("form", [None, INT8])
def test_values_that_are_not_finite_reach_their_own_results_and_no_others(backend, form, broken):
    weight = torch.randn(500, 1000)
    x = torch.randn(9, 1000)
    weight[7, 3] = x[2, 5] = broken
    bad = ~backend.matrix(500, 1000, [quantise(weight, form) if form else weight]).linear(x).isfinite()
    assert bad[:, 7].all()
    assert bad[2].all()
    assert bad.sum() == 9 + 500 - 1


@pytest.mark.parametrize("form", [None, *FORMATS])
def test_a_row_does_not_depend_on_its_batch(backend, form):
    matrix = backend.matrix(300, 512, [random_weight(backend, form and FORMATS[form], 300, 512)])
    x = torch.randn(90, 512)
    assert torch.equal(matrix.linear(x), torch.cat([matrix.linear(rows) for rows in x.split([1, 2, 4, 5, 7, 71])]))


def test_an_outlier_coarsens_only_its_own_32_inputs(backend):
    x = torch.randn(20, 96)
    x[:, 0] = 500
    x[:, 64:] = 0
    error = (backend.matrix(96, 96, [quantise(torch.eye(96), INT8)]).linear(x) - x).abs()
    assert 1 < error[:, :32].max() <= 500 / 253.9
    assert error[:, 32:64].max() <= x[:, 32:64].abs().max() / 253.9
    assert not error[:, 64:].any()


def test_bfloat16_weights_take_inputs_as_they_are_or_rounded_to_nearest(backend):
    x = torch.randn(20, 64)
    x[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties
    expected = x.bfloat16().float() if HOST.pairs_bfloat16 else x
    assert torch.equal(backend.matrix(64, 64, [torch.eye(64)]).linear(x), expected)


@pytest.mark.parametrize("form", INTEGER_FORMATS)
@pytest.mark.parametrize("chip", RUNNABLE)
def test_every_chip_multiplies_the_same_rounded_inputs(backend, chip, form):
    """The largest codes meet the largest inputs too, where a sum of 16 bits would overflow first."""
    weight = random_weight(backend, INTEGER_FORMATS[form], 80, 256)
    order = torch.tensor(weight.format.levels)[weight.codes.long()] if weight.format.levels else weight.codes
    codes = weight.codes.clone()
    codes[0] = weight.codes.flatten()[order.argmin()]
    codes[1] = weight.codes.flatten()[order.argmax()]
    weight = dataclasses.replace(weight, codes=codes)
    x = torch.randn(7, 256)
    x[0] = 1
    x[1] = -1
    matrix = matrix_for(CHIPS[chip], weight)
    together = matrix.linear(x)
    assert_same(together, rounded_to_int8(x) @ weight.dequantised().T)
    assert torch.equal(matrix.linear(x[2:3]), together[2:3])
    assert_same(matrix.rows(torch.arange(80)), weight.dequantised())


@pytest.mark.parametrize("chip", [name for name in RUNNABLE if "vnni" not in name])
def test_every_chip_multiplies_floats_alike(backend, chip):
    weight = random_weight(backend, None, 32, 256)
    x = torch.randn(21, 256)
    assert_same(matrix_for(CHIPS[chip], weight).linear(x), x @ weight.T)


def lines_with(instruction, routine):
    return [line for line in routine.assembly().splitlines() if instruction in line]


@pytest.mark.parametrize(
    ("chip", "form", "instruction", "register", "count"),
    [
        ("avx512_vnni", "q4_k", "vpdpbusd", "zmm", 16),
        ("avx512_vnni", "q8_0", "vpdpbusd", "zmm", 16),
        ("avx_vnni", "w4a16", "vpdpbusd", "ymm", 8),
        ("avx512", "q6_k", "vpmaddubsw", "zmm", 16),
        ("avx2", "w4a16", "vpmaddubsw", "ymm", 8),
        ("avx2", "q5_k", "vpmaddwd", "ymm", 1),  # sums are widened once for 32 inputs
        ("avx2", "q8_0", "vpsignb", "ymm", 8),
        ("avx2", "mxfp4", "vpshufb", "ymm", 8),
        ("sdot", "q4_k", "sdot", ".16b", 16),
        ("sdot", "mxfp4", "tbl", ".16b", 16),
    ],
)
def test_integer_tiles_compile_to_the_intended_instructions(chip, form, instruction, register, count):
    packing = Packing(INTEGER_FORMATS[form])
    lines = lines_with(instruction, integer_tile(packing, input_format(packing, CHIPS[chip]), CHIPS[chip]))
    assert len(lines) == count
    assert all(register in line for line in lines)


@pytest.mark.parametrize(
    ("chip", "instruction", "register"),
    [("avx512", "vfmadd", "zmm"), ("zen4", "vdpbf16ps", "zmm"), ("neon", "fmla", ".4s")],
)
def test_float_tiles_hold_their_sums_in_whole_registers(chip, instruction, register):
    lines = lines_with(instruction, float_tile(torch.bfloat16, CHIPS[chip], 1, 4))
    assert lines
    assert all(register in line for line in lines)
