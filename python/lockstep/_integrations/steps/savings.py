"""Counts the tokens that packed steps have spared the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Savings:
    """The tokens of some steps, on all ranks.

    Attributes:
        padded: The tokens of the trainer's own micro-batches, with their padding.
        real: The same without the padding.
        computed: The tokens of the packed batches.
    """

    padded: int = 0
    real: int = 0
    computed: int = 0

    def __add__(self, other: "Savings") -> "Savings":
        return Savings(
            self.padded + other.padded, self.real + other.real, self.computed + other.computed
        )

    def __str__(self) -> str:
        return (
            f"{self.padded:,} padded tokens, {self.real:,} real and {self.computed:,} computed, "
            f"which is {self.padded / self.computed:.1f} times fewer"
        )
