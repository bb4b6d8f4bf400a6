"""The one description of a model. It comes from plain JSON, and every size follows from it."""

from dataclasses import dataclass

from transom_kernels.geometry import Activation, KVShape


@dataclass(frozen=True)
class LayerSpec:
    window: int | None  # None on a global layer
    query_heads: int
    kv: KVShape
    frequencies: tuple[float, ...]  # of RoPE, one for each pair of columns

    @property
    def kind(self) -> str:
        return "local" if self.window else "global"


@dataclass(frozen=True)
class ModelSpec:
    family: str
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    mlp_size: int
    trained_length: int
    activation: Activation
    norm_eps: float
    attention_scale: float
    tied_head: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None

    @property
    def table_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def matrix_parameters(self) -> int:
        """All but norms and biases, which are too small to matter to memory."""
        attention = sum(
            (layer.query_heads + layer.kv.heads) * (layer.kv.key_width + layer.kv.value_width) for layer in self.layers
        )
        blocks = self.hidden_size * (attention + 3 * self.mlp_size * len(self.layers))
        return blocks + self.table_parameters * (1 if self.tied_head else 2)
