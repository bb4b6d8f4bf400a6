"""How much one step may do, so that a long prompt does not freeze running streams."""

import math
from dataclasses import dataclass

from transom.models.spec import ModelSpec
from transom.sequence import Sequence

_TARGET_SECONDS = 0.3
_FEWEST_PROMPT_TOKENS = 32  # with fewer, a step's time goes on reading weights, and shrinking it gains nothing


@dataclass(frozen=True)
class Costs:
    """In units of one token's pass through the layers' matrices."""

    per_visible_token: float = 0
    per_logit_row: float = 0

    @classmethod
    def of(cls, spec: ModelSpec) -> "Costs":
        global_layers = (layer for layer in spec.layers if not layer.window)
        attention = sum(layer.query_heads * (layer.kv.key_width + layer.kv.value_width) for layer in global_layers)
        return cls(attention / spec.block_parameters, spec.table_parameters / spec.block_parameters)

    def per_token(self, sequence: Sequence) -> float:
        needs_logits = sequence.gap == 1 or sequence.scoring
        return 1 + sequence.computed * self.per_visible_token + needs_logits * self.per_logit_row


class Budget:
    """What is left of one step."""

    def __init__(self, tokens: int, work: float, costs: Costs) -> None:
        self._tokens, self._work, self._costs = tokens, work, costs
        self._guaranteed = _FEWEST_PROMPT_TOKENS

    def allows(self, sequence: Sequence) -> int:
        return int(min(self._tokens, max(self._guaranteed, self._work / self._costs.per_token(sequence))))

    def spend(self, sequence: Sequence, tokens: int, *, on_prompt: bool = True) -> None:
        self._tokens -= tokens
        self._work -= tokens * self._costs.per_token(sequence)
        self._guaranteed = max(0, self._guaranteed - tokens * on_prompt)


class Pace:
    """With no costs, every step gets `max_tokens`. With them, the budget follows measured step times."""

    def __init__(self, max_tokens: int, costs: Costs | None = None) -> None:
        self.max_tokens = max_tokens
        self._costs = costs
        self._work_per_second = 0.0

    def budget(self) -> Budget:
        work = self._work_per_second * _TARGET_SECONDS if self._costs else math.inf
        return Budget(self.max_tokens, work, self._costs or Costs())

    def record(self, plan: dict[Sequence, int], seconds: float) -> None:
        """Call before the plan's sequences advance."""
        if self._costs and sum(plan.values()) >= _FEWEST_PROMPT_TOKENS:
            rate = sum(count * self._costs.per_token(sequence) for sequence, count in plan.items()) / seconds
            self._work_per_second = (rate + (self._work_per_second or rate)) / 2
