"""The one description of a model. It comes from plain JSON, and every size follows from it."""

from dataclasses import dataclass

from transom_kernels.geometry import Activation, KVShape


@dataclass(frozen=True)
class LayerSpec:
    window: int | None  # None on a global layer
    query_heads: int
    kv: KVShape
    frequencies: tuple[float, ...] = ()  # of RoPE, one for each pair of columns
    shares_cache: bool = False  # it reads another layer's
    rotated_keys: int | None = None  # where keys follow from values, only these columns of them are stored

    @property
    def kind(self) -> str:
        return "shared" if self.shares_cache else "local" if self.window else "global"

    @property
    def stored(self) -> KVShape:
        return KVShape(self.kv.heads, self.rotated_keys or self.kv.key_width, self.kv.value_width)

    @property
    def projected_columns(self) -> int:
        """The outputs of its query, key and value matrices, and the inputs of its output matrix."""
        own = 0 if self.shares_cache else self.kv.value_width + (0 if self.rotated_keys else self.kv.key_width)
        return self.query_heads * (self.kv.key_width + self.kv.value_width) + self.kv.heads * own


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """Enough to plan its memory."""

    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    mlp_size: int
    trained_length: int
    tied_head: bool
    other_parameters: int = 0  # such as idle experts
    state_bytes: int = 0  # for each sequence, in layers that keep a fixed state and no keys

    @property
    def table_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def block_parameters(self) -> int:
        return self.hidden_size * sum(layer.projected_columns + 3 * self.mlp_size for layer in self.layers)

    @property
    def matrix_parameters(self) -> int:
        """All but norms and biases, which are too small to matter to memory."""
        return self.block_parameters + self.table_parameters * (1 if self.tied_head else 2) + self.other_parameters


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelSizes):
    """Enough to run it."""

    family: str
    activation: Activation
    norm_eps: float
    attention_scale: float
    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
