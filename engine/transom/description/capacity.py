"""How much the engine can hold."""

from dataclasses import dataclass

from transom.description.cache_layout import CacheLayout
from transom.system.units import format_size


@dataclass(frozen=True)
class Capacity:
    """One rank's cache, and the limits on what runs in it."""

    layout: CacheLayout
    pages: int
    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    largest_span: int = 0  # the most tokens that one step may have to take together

    @property
    def largest_chunk(self) -> int:
        """The most rows that one sequence has in a step."""
        return max(self.max_step_tokens, self.largest_span)

    def sequences_at_once(self, pages_each: int) -> int:
        return min(self.pages // pages_each, self.max_sequences)

    def table(self) -> str:
        layout = self.layout
        lines = [*layout.table(), f"{'context':>14}{'cache each':>21}{'fit at once':>13}"]
        for length in [n for n in (1024, 8192, 32768) if n < self.max_model_len] + [self.max_model_len]:
            pages = layout.pages_for(length)
            cache_each = format_size(pages * layout.page_bytes)
            lines.append(f"{length:>14,}{cache_each:>21}{self.sequences_at_once(pages):>13,}")
        return "\n".join(f"  {line}" for line in lines)
