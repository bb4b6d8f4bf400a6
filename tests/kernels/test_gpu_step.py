"""Traces the engine's steps on fake CUDA tensors, which raise if their values are read or devices are mixed."""

import ctypes
from array import array
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from transom.engine.engine import Engine
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.protocol.request import Decoding, Generate, Request
from transom.runner.device import Memory
from transom_kernels import transfer
from transom_kernels.cuda.chips import Chip
from transom_kernels.reference.backend import ReferenceBackend
from transom_kernels.replay import ReplayError

GPU = torch.device("cuda", 0)
COPIES = (torch.ops.aten.to, torch.ops.aten._to_copy, torch.ops.aten.copy_)


class Trace(TorchDispatchMode):
    """Notes what fake tensors let pass: an operation that waits for a copy between the host and the device."""

    def __init__(self):
        super().__init__()
        self.waits, self.kernels = [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.device.type for tensor in tensors if tensor.ndim}) > 1:
            non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
            if not (operation.overloadpacket in COPIES and non_blocking):
                self.waits.append(str(operation))
        return result

    def launch(self, kernel, *args, grid, warmup, **constants):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.device == GPU and tensor.is_contiguous() for tensor in tensors), kernel.__name__
        self.kernels.add(kernel.__name__)


@pytest.fixture
def device_guard():
    """Indexing asks for a device's guard. A CPU build of torch has none for CUDA, so it borrows the CPU's idle one."""
    pytest.importorskip("triton")
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards, cpu, cuda = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE"), 0, 1
    own = guards[cuda]
    guards[cuda] = own or guards[cpu]
    yield
    guards[cuda] = own


@pytest.fixture
def trace(monkeypatch, device_guard):
    from transom_kernels.cuda import backend, draw_kernels

    def download(tensors):
        transfer.download(tensors)
        shapes = [tensor.shape for tensor in tensors]
        return lambda: [np.zeros(shape, int).tolist() for shape in shapes]  # the one wait, for the step before

    trace = Trace()
    monkeypatch.setattr(type(draw_kernels.race), "run", lambda *args, **constants: trace.launch(*args, **constants))
    monkeypatch.setattr(backend, "chip_of", lambda _: Chip((9, 0), 132))
    monkeypatch.setattr(backend.CudaBackend, "_record", ReferenceBackend._record)
    monkeypatch.setattr(backend.CudaBackend, "replay_sizes", (4,))
    monkeypatch.setattr("transom.engine.startup.choose_backend", lambda _: backend.CudaBackend(GPU, torch.bfloat16))
    for module in ("runner.model", "engine.startup"):
        monkeypatch.setattr(f"transom.{module}.measure_memory", lambda *_: Memory(1 << 30))
    monkeypatch.setattr("transom.runner.results.download", download)
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield trace


@pytest.mark.parametrize(
    ("structure", "flags"),
    [
        ("gemma4_text", {"kv_cache_dtype": "fp8"}),
        ("gemma4_experts", {"quantization": "int8"}),
        ("gemma3n_text", {}),
        ("gpt_oss", {}),
        ("ministral3", {"enforce_eager": True}),
    ],
)
def test_steps_never_wait_for_the_device(tmp_path, trace, structure, flags):
    tiny.tiny_config(structure).to_json_file(tmp_path / "config.json", use_diff=False)
    options = EngineOptions(
        load_format="dummy", kv_cache_memory_bytes="8MiB", max_num_seqs=4, spec_method="none", **flags
    )
    engine = Engine(open_checkpoint(str(tmp_path / "config.json"), options), options)
    decodings = [Decoding(top_k=5, top_p=0.9), Decoding(temperature=0, logprobs=2, repetition_penalty=1.2)]
    for index, decoding in enumerate(decodings):
        engine.add(Request(index, array("i", range(5, 35)), Generate(3, decoding)))
    events = []
    with trace:
        while engine.busy:
            events += engine.step()
    assert [event.token for event in events] == [0] * 6
    assert trace.waits == []
    assert {"attend_tiles", "race"} <= trace.kernels


def test_the_trace_notices_each_kind_of_wait(trace):
    x = torch.zeros(3, device=GPU)
    with trace, torch.inference_mode():
        x.cpu()
        torch.zeros(3).to(GPU)
        x[torch.zeros(1, dtype=torch.int64)]
        assert len(trace.waits) == 3
        with pytest.raises(RuntimeError, match=r"local_scalar|item"):
            x.sum().item()


def test_recording_refuses_to_read_the_device_even_in_plain_code(trace):
    from transom_kernels.cuda.backend import CudaBackend

    backend = CudaBackend(GPU, torch.bfloat16)
    x = torch.zeros(3, device=GPU)
    with pytest.raises(ReplayError, match="on the host"):
        backend.record(lambda: backend.plain(lambda: x * x.max().item()))
