"""What an engine expects a model to need."""

from dataclasses import dataclass

UNREAD_WEIGHTS_FACTOR = 1.2


@dataclass(frozen=True)
class Estimate:
    size: int = 0  # on one device; 0 where nothing is known
    per_further_device: int = 0
    attention_heads: int | None = None  # if the number of its devices must divide them; 0 where unknown
