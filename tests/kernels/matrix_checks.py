"""Products, lookups and experts against the definition of each format."""

import torch
from comparing import REFERENCE, Checks, assert_close, plain, random_input

from transom_kernels.geometry import ceil_div
from transom_kernels.quantised import FP8, INT8, Format, Quantised, dense

CHECKS = Checks()
FORMATS = {
    "int8": INT8,
    "fp8": FP8,
    "fp8_blocks": Format(8, 128, torch.bfloat16, floating=True),
    "w4a16": Format(4, 32, torch.bfloat16),
    "mxfp4": Format(4, 32, torch.bfloat16, levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)),
    "q8_0": Format(8, 32, torch.float16),
    "q5_1": Format(5, 32, torch.float16, offsets=True),
    "q2_k": Format(2, 256, torch.float16, group=16, offsets=True),
    "q3_k": Format(3, 256, torch.float16, group=16),
    "q4_k": Format(4, 256, torch.float16, group=32, offsets=True),
    "q6_k": Format(6, 256, torch.float16, group=16),
    "stepped_levels": Format(4, 256, torch.float16, group=32, levels=tuple(range(-128, 128, 17))),
}


def random_weight(backend, form, outputs, inputs):
    """Every code appears. With no format, the weight is dense."""
    if form is None:
        return torch.randn(outputs, inputs).to(backend.dtype).float()
    codes = torch.randint(2**form.bits, (outputs, inputs))
    if form.floating:
        codes = codes.masked_fill(codes % 128 == 127, 0).to(torch.uint8).view(torch.float8_e4m3fn)  # all but NaN
    elif form.offsets or form.levels:
        codes = codes.to(torch.uint8)
    else:
        codes = (codes - 2 ** (form.bits - 1)).to(torch.int8)
    scales, offsets = (torch.randn(2, outputs, ceil_div(inputs, form.block or inputs)) / 64).to(form.scale_dtype)
    steps, offset_steps = torch.randint(-32, 64, (2, outputs, ceil_div(inputs, form.group or inputs)), dtype=torch.int8)
    return Quantised(
        format=form,
        codes=codes,
        scales=scales,
        offsets=offsets if form.offsets else None,
        steps=steps if form.group else None,
        offset_steps=offset_steps if form.group and form.offsets else None,
    )


def matrix_of(backend, weight, inputs):
    return backend.matrix(len(weight), inputs, (weight[row : row + 7] for row in range(0, len(weight), 7)))


def exact_input(backend, rows, inputs):
    """Rows that stay exact where a back end rounds them to the weights' type."""
    return random_input(backend, rows, inputs).to(backend.dtype).to(backend.activation_dtype)


def whole_numbers(backend, rows, inputs):
    """Rows that stay exact where a back end scales them: each 32 inputs to int8 on a CPU, and a row to fp8 on a GPU."""
    if type(backend).__name__ == "CpuBackend":  # not imported, since a GPU's machine may lack numba
        x = torch.randint(-127, 128, (rows, inputs))
        x[:, ::32] = 127
        return x / 2 ** torch.randint(4, 8, (rows, ceil_div(inputs, 32))).repeat_interleave(32, dim=1)[:, :inputs]
    x = torch.randint(-7, 8, (rows, inputs))
    x[:, 0] = 7  # which divides 448
    return (x / 2 ** torch.randint(4, (rows, 1))).to(backend.device, backend.activation_dtype)


@CHECKS.cases(**{f"{n}x{k}": (n, k) for n, k in [(1, 1), (16, 64), (37, 51), (300, 130), (1000, 640)]})
def dense_matrix(backend, outputs, inputs):
    weight = random_weight(backend, None, outputs, inputs)
    matrix = matrix_of(backend, weight, inputs)
    for rows in [*range(10), 16, 73, 200]:
        x = exact_input(backend, rows, inputs)
        assert_close(matrix.linear(x), plain(x) @ weight.T, backend.activation_dtype)
    ids = torch.randint(outputs, (9,))
    assert torch.equal(plain(matrix.rows(ids.to(backend.device))), weight[ids])


@CHECKS.cases(
    **{name: (form, 37, 512 if form.group else 288) for name, form in FORMATS.items()},
    ragged=(INT8, 150, 51),
    ragged_fp8=(FP8, 150, 51),
    long=(FORMATS["w4a16"], 16, 1056),
)
def quantised_matrix(backend, form, outputs, inputs):
    weight = random_weight(backend, form, outputs, inputs)
    matrix = matrix_of(backend, weight, inputs)
    wide = weight.dequantised()
    for rows in (0, 1, 19, 300):
        x = whole_numbers(backend, rows, inputs)
        assert_close(matrix.linear(x), plain(x) @ wide.T, backend.activation_dtype)
    ids = torch.randint(outputs, (9,), dtype=torch.int32)
    assert_close(matrix.rows(ids.to(backend.device)), wide[ids], backend.activation_dtype)


@CHECKS.cases(**{name: (form,) for name, form in FORMATS.items()})
def quantised_matrix_stays_packed(backend, form):
    weight = random_weight(backend, form, 64, 512)
    beside_codes = sum(part.nbytes for part in weight.parts.values()) - weight.codes.nbytes
    assert matrix_of(backend, weight, 512).nbytes <= 64 * 512 * form.bits / 8 + 2 * beside_codes


@CHECKS.cases(
    dense=(None, 40, 150), mxfp4=(FORMATS["mxfp4"], 72, 96), q4_k=(FORMATS["q4_k"], 24, 256), fp8=(FP8, 16, 64)
)
def grouped(backend, form, outputs, inputs):
    weight = random_weight(backend, form, 5 * outputs, inputs)
    matrix = matrix_of(backend, weight, inputs)
    expected = matrix_of(REFERENCE, dense(weight), inputs)
    popularity = torch.tensor([1, 0, 30, 1, 1.0])  # one expert is idle, and one has more than a tile of rows
    for rows, row_for_each_choice in [(0, False), (1, False), (20, True), (75, False)]:
        experts = popularity.expand(rows + 1, -1).multinomial(2)[:rows].int()
        x = (whole_numbers if form else exact_input)(backend, rows * (2 if row_for_each_choice else 1), inputs)
        actual = matrix.grouped(x, experts.to(backend.device), outputs)
        assert_close(actual, expected.grouped(plain(x), experts, outputs), backend.activation_dtype)
