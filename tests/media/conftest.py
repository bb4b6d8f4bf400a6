import functools

import pytest
import tiny_vision

from transom.frontend.media import reader
from transom.frontend.sandbox.worker import Worker


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return functools.cache(lambda kind: tiny_vision.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session", autouse=True)
def shared_workers():
    """An image worker takes seconds to start, so models with the same processor share one."""
    workers = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "Worker", lambda *arguments: workers.setdefault(repr(arguments), Worker(*arguments)))
        yield
