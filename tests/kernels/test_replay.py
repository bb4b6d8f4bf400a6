"""Recording refuses whatever a replay would miss, on every back end."""

import numpy as np
import pytest
import torch

from backends import make_backend
from transom import SamplingParams, TransomError
from transom.models.layers import GatedMLP
from transom_kernels.backend import Backend
from transom_kernels.cpu.backend import CpuBackend
from transom_kernels.replay import ReplayError

every_backend = pytest.mark.parametrize("name", ["reference", "cpu", "triton"])

MISSED = {
    "arithmetic": lambda x, index: x * 1.0,
    "in place": lambda x, index: x.mul_(1.0),
    "assignment": lambda x, index: x.__setitem__(0, 1.0),
    "a function": lambda x, index: torch.nn.functional.relu(x, inplace=True),
    "a new tensor": lambda x, index: torch.zeros(3),
    "a cast": lambda x, index: x.to(torch.float64),
    "a reshape that copies": lambda x, index: x.T.reshape(-1),
    "a gather": lambda x, index: x[index[None]],
    "a view at a tensor's value": lambda x, index: x[index],
    "a slice to a tensor's value": lambda x, index: x[:, :index],
    "item": lambda x, index: index.item(),
    "tolist": lambda x, index: x.tolist(),
    "numpy": lambda x, index: np.asarray(x),
    "a branch": lambda x, index: 1 if index else 0,
    "a count": lambda x, index: range(index),
}


@every_backend
@pytest.mark.parametrize("fault", MISSED)
def test_what_a_replay_would_miss_is_refused(name, fault):
    backend = make_backend(name)
    x = torch.ones(2, 16, device=backend.device)
    index = torch.tensor(1, device=backend.device)
    with torch.inference_mode(), pytest.raises(ReplayError):
        backend.record(lambda: MISSED[fault](x, index))
    assert (x * 2).sum() == 64  # the guard is gone, and nothing was written


@every_backend
def test_views_and_plain_code_are_replayed(name):
    backend = make_backend(name)
    x = torch.randn(2, 32, device=backend.device)
    gain = torch.ones(16, device=backend.device)

    def forward():
        first, _ = backend.plain(torch.mul, x, 2).view(len(x), -1, 16).contiguous().float()
        backend.plain(lambda: backend.add_norm(first, first.clone(), None, gain, 0.1))
        return backend.norm(first[: x.shape[0]], gain, 1.0)

    result, replay = backend.record(forward)
    x.normal_()
    replay()
    assert torch.equal(result, forward())


def test_plain_code_cannot_hand_a_number_out():
    backend = make_backend("cpu")
    x = torch.ones(1)
    with pytest.raises(ReplayError, match="must return tensors"):
        backend.record(lambda: backend.plain(x.item))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
@every_backend
def test_a_model_that_multiplies_by_one_outside_the_tape(name, load, tiny_folder, monkeypatch, caplog):
    backend = make_backend(name)
    backend.replay_sizes = (1,)
    backend.recordings_kept = 1  # so that it records at the first such step, not at the start
    mlp = GatedMLP.__call__
    monkeypatch.setattr(GatedMLP, "__call__", lambda self, x: mlp(self, x) * 1.0)
    llm = load(tiny_folder("gemma3_text"), backend, spec_method="none")
    with pytest.raises(TransomError):
        llm.generate([5, 6], SamplingParams(max_tokens=4, ignore_eos=True))
    assert "ReplayError" in caplog.text
    assert "mlp(self, x) * 1.0" in caplog.text


def test_a_new_operation_must_be_written_for_each_back_end():
    concrete = {name for name in vars(Backend) if callable(getattr(Backend, name))} - Backend.__abstractmethods__
    assert concrete == {"__init__", "record", "stepping"}
    assert CpuBackend.__bases__ == (Backend,)
