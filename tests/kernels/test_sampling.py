import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from backends import make_backend
from transom_kernels.reference.sampling import sample
from transom_kernels.sampling import NOT_FINITE, Sampling


def make_sampling(rows, vocabulary, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, edits=0, allowed=1.0, seed=0):
    """With `allowed` below 1, every other row has a mask that lets through about that share of tokens."""
    random = np.random.default_rng(seed)
    bits = random.random((rows * (allowed < 1), vocabulary + -vocabulary % 32)) < allowed
    bits[:, 17] = True
    return Sampling(
        np.arange(rows + 1) * edits,
        np.concatenate([random.choice(vocabulary, edits, replace=False) for _ in range(rows)]),
        random.uniform(0.5, 2, rows * edits).astype(np.float32),
        random.choice([-np.inf, -1, 0, 3], rows * edits).astype(np.float32),
        np.where((np.arange(rows) % 2 == 0) & (allowed < 1), np.arange(rows)[::-1], -1),
        np.packbits(bits, axis=1, bitorder="little").view(np.int32),
        np.full(rows, temperature, np.float32),
        np.full(rows, top_k),
        np.full(rows, top_p, np.float32),
        np.full(rows, min_p, np.float32),
        random.integers(2**32, size=(rows, 2)),
    )


def make_head(name, weight, softcap=None, dtype=torch.float32):
    backend = make_backend(name, dtype)
    return backend.head(backend.matrix(*weight.shape, [weight]), softcap), backend.device


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "edits": 300},
    {},
    {"temperature": 0.01},
    {"temperature": 30, "edits": 300},
    {"temperature": 0.7, "top_k": 5, "edits": 50},
    {"top_k": 64, "top_p": 0.95},
    {"top_k": 3000},
    {"top_k": 64, "allowed": 0.002},
    {"temperature": 0, "allowed": 0.5},
    {"allowed": 0.01},
    {"top_k": 10**6, "top_p": 0.3},
    {"top_p": 1e-9},
    {"temperature": 1.5, "min_p": 0.2, "top_p": 0.9},
]


def test_draws_follow_the_distribution_that_transformers_defines():
    torch.manual_seed(0)
    draws, logits = 40_000, torch.randn(1, 50) * 2
    expected = logits
    for warper in (TemperatureLogitsWarper(1.3), TopKLogitsWarper(20), TopPLogitsWarper(0.9), MinPLogitsWarper(0.05)):
        expected = warper(None, expected)
    expected = expected.softmax(dim=1)[0]
    tokens = sample(logits.expand(draws, -1), make_sampling(draws, 50, 1.3, 20, 0.9, 0.05))
    seen = torch.bincount(tokens, minlength=50) / draws
    assert torch.equal(seen > 0, expected > 0)
    assert ((seen - expected).abs() <= 4 * (expected / draws).sqrt()).all()


@pytest.mark.parametrize("name", ["cpu", "triton"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_back_ends_draw_the_reference_token(name, settings):
    torch.manual_seed(0)
    logits, sampling = torch.randn(24, 5003) * 2, make_sampling(24, 5003, **settings)
    head, device = make_head(name, torch.eye(2))
    assert head.draw(logits.to(device), sampling).tolist() == sample(logits, sampling).tolist()


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_screened_head_draws_the_same_token_as_the_full_one(settings, dtype, softcap):
    torch.manual_seed(0)
    weight, hidden = torch.randn(5003, 67) / 8, torch.randn(100, 67)
    weight[:, 0] *= 100  # an outlier column makes the int8 copy coarse, so its ranking alone would be wrong
    hidden[:, 0] /= 100
    weight[4000] = weight[17]
    head, _ = make_head("cpu", weight, softcap, dtype)
    head.most_wanted, sampling = np.inf, make_sampling(100, 5003, **settings)
    assert head.sample(hidden, sampling).tolist() == sample(head.logits(hidden), sampling).tolist()


def test_screened_head_allows_for_the_rounding_of_its_inputs():
    """The copy of these weights is exact, but beside an outlier the inputs that decide the draw round to zero."""
    torch.manual_seed(0)
    weight = torch.randint(-1, 2, (5003, 32)).float()
    hidden = torch.randn(20, 32)
    weight[:, 0] = 0
    hidden[:, 0] = 2000
    head, _ = make_head("cpu", weight)
    sampling = make_sampling(20, 5003, temperature=0)
    assert head.sample(hidden, sampling).tolist() == head.logits(hidden).argmax(dim=1).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5}], ids=str)
def test_rows_that_are_not_finite_are_marked_alone(name, settings):
    weight, hidden = torch.randn(100, 16), torch.randn(3, 16)
    hidden[0, 3], hidden[2, 5] = torch.nan, torch.inf
    head, device = make_head(name, weight)
    tokens = head.sample(hidden.to(device), make_sampling(3, 100, **settings))
    assert (tokens == NOT_FINITE).tolist() == [True, False, True]

    weight[7, 0] = torch.nan
    head, _ = make_head(name, weight)
    assert head.sample(hidden[1:2].to(device), make_sampling(1, 100, **settings)).tolist() == [NOT_FINITE]
