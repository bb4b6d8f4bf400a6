"""A shard that talks to the other ranks: gloo between CPU processes, NCCL between GPUs."""

import pickle
from collections.abc import Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, distributed

from transom.description.shard import Shard
from transom_kernels.backend import Backend
from transom_kernels.geometry import ceil_div
from transom_kernels.weights import Matrix

_PATIENCE = timedelta(minutes=10)


class LinkedShard(Shard):
    """A shard whose sums and tables reach across ranks, once `connect` has met the others."""

    def __init__(self, rank: int, ranks: int, backend: Backend, followers: Sequence[Connection] = ()) -> None:
        super().__init__(rank, ranks)
        self.backend = backend
        self._followers = followers
        self.group: Any = None  # ranks meet only once all have loaded, so that one which fails hangs no other

    def connect(self, meeting_file: str) -> None:
        c10d: Any = distributed  # groups are made directly, so that a process may hold several engines
        store = c10d.FileStore(meeting_file, self.ranks)
        if self.backend.device.type == "cuda":
            self.group = c10d.ProcessGroupNCCL(store, self.rank, self.ranks, c10d.ProcessGroupNCCL.Options())
            return
        gloo = c10d.ProcessGroupGloo
        options = gloo._Options()  # by default it would listen on the host's public address
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = _PATIENCE
        self.group = gloo(store, self.rank, self.ranks, options)

    def sum(self, x: Tensor) -> Tensor:
        def reduce() -> Tensor:
            self.group.allreduce([x]).wait()
            return x

        return self.backend.plain(reduce) if x.numel() else x

    def from_leader(self, x: Tensor) -> Tensor:
        self.group.broadcast(x, 0).wait()
        return x

    def whole_table(self, own: Matrix, rows: int) -> Matrix:
        return _SplitTable(own, rows, self)

    def repeat_on_followers(self, method: str, *args: object) -> None:
        if self._followers:
            message = pickle.dumps((method, args))  # `send` would put tensors in shared memory
            for follower in self._followers:
                follower.send_bytes(message)


class _SplitTable:
    """An embedding or a head of which each rank holds some rows."""

    def __init__(self, own: Matrix, rows: int, shard: LinkedShard) -> None:
        self.nbytes = own.nbytes
        self._own = own
        self._shard = shard
        self._parts = [Shard(rank, shard.ranks).part(rows, 1) for rank in range(shard.ranks)]
        self._widest = ceil_div(rows, shard.ranks)

    def rows(self, ids: Tensor) -> Tensor:
        plain = self._shard.backend.plain
        own = self._parts[self._shard.rank]
        found = self._own.rows(plain(lambda: ids.clamp(own.start, own.stop - 1) - own.start))
        found = plain(lambda: found.masked_fill_(((ids < own.start) | (ids >= own.stop))[:, None], 0))
        return self._shard.sum(found)

    def linear(self, x: Tensor) -> Tensor:
        """The leader's `x` goes to every rank."""
        self._shard.repeat_on_followers("follow_logits", len(x))
        own = self._own.linear(self._shard.from_leader(x.contiguous()))
        own = torch.nn.functional.pad(own, (0, self._widest - own.shape[1]))
        gathered = [torch.empty_like(own) for _ in self._parts]
        self._shard.group.allgather([gathered], [own]).wait()
        return torch.cat([each[:, : len(part)] for each, part in zip(gathered, self._parts, strict=True)], dim=1)

    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        raise TypeError("a table holds no experts")
