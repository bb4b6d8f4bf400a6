import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

pytest_plugins = ["shared_fixtures"]  # after the line above: Triton reads it on import


SLOW = ("deploy/*", "test_*_fuzz.py", "test_real_models.py", "test_gpu_compilation.py")  # for `make test-slow`


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.path.match(pattern) for pattern in SLOW):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.name != "test_real_models.py")  # the longest file goes first
