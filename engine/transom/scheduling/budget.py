"""How much one step may do, so that a long prompt does not freeze running streams."""

import math
from dataclasses import dataclass

from transom.description.spec import ModelSpec
from transom.scheduling.sequence import SequenceState

_TARGET_SECONDS = 0.3
_FEWEST_PROMPT_TOKENS = 32  # with fewer, a step's time goes on reading weights, and shrinking it gains nothing
_SCORING_PER_LOGIT = 1500  # the multiply-adds that take as long as normalising and ranking one logit


@dataclass(frozen=True)
class Costs:
    """What a row adds to a step, in units of one token's pass through the matrices of the layers that own a cache."""

    per_visible_token: float = 0
    per_logit_row: float = 0
    per_scored_row: float = 0  # beside its logits

    @classmethod
    def of(cls, spec: ModelSpec) -> "Costs":
        owners = [index for index, layer in enumerate(spec.layers) if not layer.shares_cache]
        unbounded = (layer for layer in spec.layers if not layer.cache.window and not layer.shares_cache)
        attention = sum(layer.query_heads * (layer.kv.key_width + layer.kv.value_width) for layer in unbounded)
        prefill = sum(map(spec.layer_parameters, owners))
        after = spec.table_parameters + spec.active_layer_parameters - prefill
        return cls(
            per_visible_token=attention / prefill,
            per_logit_row=after / prefill,
            per_scored_row=spec.vocab_size * _SCORING_PER_LOGIT / prefill,
        )

    def per_token(self, sequence: SequenceState) -> float:
        cost = 1 + sequence.next_position * self.per_visible_token
        if sequence.scoring:
            return cost + self.per_logit_row + self.per_scored_row
        return cost + self.per_logit_row if sequence.uncomputed == 1 else cost


class StepBudget:
    """What is left of one step, in tokens and in work."""

    def __init__(self, tokens: int, work: float, costs: Costs) -> None:
        self.work_spent = 0.0
        self._tokens = tokens
        self._work = work
        self._costs = costs
        self._guaranteed = _FEWEST_PROMPT_TOKENS

    def allows(self, sequence: SequenceState) -> int:
        """How many more of this sequence's tokens fit."""
        affordable = (self._work - self.work_spent) / self._costs.per_token(sequence)
        return int(max(0, min(self._tokens, max(self._guaranteed, affordable))))

    def spend(self, sequence: SequenceState, tokens: int, *, on_prompt: bool = True) -> None:
        self._tokens -= tokens
        self.work_spent += tokens * self._costs.per_token(sequence)
        if on_prompt:
            self._guaranteed = max(0, self._guaranteed - tokens)


class StepSizer:
    """Gives each step its budget. With no costs that is `max_tokens`; with them, it follows measured step times."""

    def __init__(self, max_tokens: int, costs: Costs | None = None) -> None:
        self.max_tokens = max_tokens
        self._costs = costs
        self._work_per_second = 0.0

    def budget(self) -> StepBudget:
        work = self._work_per_second * _TARGET_SECONDS if self._costs else math.inf
        return StepBudget(self.max_tokens, work, self._costs or Costs())

    def record(self, rows: int, work: float, seconds: float) -> None:
        if rows < _FEWEST_PROMPT_TOKENS:  # too small to say anything about speed
            return
        rate = work / seconds
        mean = (rate + (self._work_per_second or rate)) / 2
        self._work_per_second = min(rate, mean)  # a slowdown is believed at once, since streams are waiting
