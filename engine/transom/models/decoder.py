"""A whole model: embedding, blocks and head."""

import torch
from torch import Tensor

from transom.loading.weights import Weights
from transom.models.registry import FAMILIES
from transom.models.spec import ModelSpec
from transom.runner.batch import Batch


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        family = FAMILIES[spec.family]
        self._ops, self._eps = weights.backend, spec.norm_eps
        self._blocks = [family.block(spec, index, weights) for index in range(len(spec.layers))]
        self._gains = [block.before_attention for block in self._blocks] + [family.final_gain(spec, weights)]
        self._embedding, output = weights.embedding_and_head(spec.hidden_size, spec.tied_head)
        # Gemma was trained with this scale rounded to the weights' type.
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=self._ops.dtype).item()
        self.head = self._ops.head(output, spec.logit_softcap)
        self.blocks_run = 0  # shows that a slow step is advancing

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden state of each row that needs logits."""
        stream = self._ops.scale(self._embedding.rows(batch.tokens), self._embedding_scale)
        normed = self._ops.norm(stream, self._gains[0], self._eps)
        for block, next_gain in zip(self._blocks, self._gains[1:], strict=True):
            stream, normed = block(stream, normed, next_gain, batch)
            self.blocks_run += 1
        return normed
