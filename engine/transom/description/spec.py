"""The one description of a model. It comes from plain JSON, and every size follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transom.description.cache_kinds import CacheKind, Full, Window
from transom_kernels.geometry import Activation, KVShape


@dataclass(frozen=True)
class LayerSpec:
    """One layer's attention."""

    window: int | None  # None on a global layer
    query_heads: int
    kv: KVShape
    frequencies: tuple[float, ...] = ()  # of RoPE, one for each pair of columns
    shares_cache: bool = False  # it reads that of the last layer of its kind that has one
    bidirectional_spans: bool = False  # whether an image's tokens see each other both ways

    @property
    def cache(self) -> CacheKind:
        """The kind of cache that it reads."""
        return Window(self.window) if self.window else Full()

    @property
    def projected_columns(self) -> int:
        """The outputs of its query, key and value matrices, and the inputs of its output matrix."""
        own = 0 if self.shares_cache else self.kv.projected_width
        return self.query_heads * (self.kv.key_width + self.kv.value_width) + own


def count_cache_owners(layers: Sequence[LayerSpec]) -> int:
    return sum(1 for layer in layers if not layer.shares_cache)


class ExpertSizes(NamedTuple):
    """The experts of each layer: how many it has, how many a token takes, and the width of one."""

    total: int = 0
    chosen: int = 0
    width: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """Enough of a model to plan its memory.

    Layers that share a cache come last. That lets rows which need no logits stop at the last layer that owns one.
    """

    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    mlp_sizes: tuple[int, ...]  # of each layer's dense MLP
    trained_length: int
    tied_head: bool
    experts: ExpertSizes = ExpertSizes()  # noqa: RUF009
    per_layer_width: int = 0  # of per-layer embeddings
    per_layer_vocab_size: int = 0
    other_parameters: int = 0
    state_bytes: int = 0  # for each sequence, in layers that keep a fixed state and no keys

    def __post_init__(self) -> None:
        if any(layer.shares_cache for layer in self.layers[: count_cache_owners(self.layers)]):
            raise ValueError("Layers that share a cache must come after every layer that owns one.")

    @property
    def has_bidirectional_spans(self) -> bool:
        """Whether an image's tokens see each other both ways, so that one step must compute them all."""
        return any(layer.bidirectional_spans for layer in self.layers)

    @property
    def table_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def per_layer_table_parameters(self) -> int:
        return self.per_layer_vocab_size * self.per_layer_width * len(self.layers)

    def layer_parameters(self, index: int) -> int:
        """The parameters of a layer that one token passes through."""
        widths = self.mlp_sizes[index] + self.experts.chosen * self.experts.width + self.per_layer_width
        return self.hidden_size * (self.layers[index].projected_columns + 3 * widths + self.experts.total)

    @property
    def active_layer_parameters(self) -> int:
        return sum(map(self.layer_parameters, range(len(self.layers))))

    @property
    def matrix_parameters(self) -> int:
        """All parameters but norms and biases, which are too small to matter to memory."""
        total, chosen, width = self.experts
        idle_experts = 3 * self.hidden_size * width * (total - chosen) * len(self.layers)
        tables = self.table_parameters * (1 if self.tied_head else 2) + self.per_layer_table_parameters
        return self.active_layer_parameters + idle_experts + tables + self.other_parameters


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelSizes):
    """Enough of a model to run it. A family may add fields of its own."""

    family: str
    activation: Activation
    norm_eps: float
    attention_scale: float
    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
