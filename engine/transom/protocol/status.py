"""What the engine reports about itself."""

from dataclasses import dataclass, field

from transom.description.capacity import Capacity


@dataclass(frozen=True)
class EngineInfo:
    """Fixed once the model is loaded."""

    capacity: Capacity
    vocab_size: int
    weight_bytes: int


@dataclass(frozen=True)
class EngineStats:
    """As things stand between steps."""

    running: int = 0
    waiting: int = 0
    used_pages: dict[str, int] = field(default_factory=dict)  # by kind
    cached_pages: int = 0
    running_tokens: int = 0
    computed_prompt_tokens: int = 0
    preemptions: int = 0
    stalls: dict[str, int] = field(default_factory=dict)
    drafted: int = 0
    accepted: int = 0
    device_bytes: int = 0

    def totals(self) -> "EngineStats":
        """What is left when the engine is gone."""
        return EngineStats(
            computed_prompt_tokens=self.computed_prompt_tokens,
            preemptions=self.preemptions,
            stalls=self.stalls,
            drafted=self.drafted,
            accepted=self.accepted,
        )
