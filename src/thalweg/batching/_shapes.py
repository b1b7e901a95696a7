"""The usual learning rate schedules, by name."""

import math
from dataclasses import dataclass

from thalweg._checks import check_choice, check_number
from thalweg.errors import InputError


@dataclass(frozen=True)
class Shape:
    """The learning rate factor at each fraction of a run, as in transformers' schedules.

    Attributes:
        name: ``constant``, ``cosine``, ``linear``, or ``wsd`` (warm-up, stable, linear decay).
        warmup: The fraction of the run over which the learning rate rises from 0.
        decay: For ``wsd``, the fraction of the run over which it falls.
        final: The factor at the end.

    Example:
        >>> [Shape("wsd", 0.25, 0.5, 0.0)(share / 8) for share in (1, 3, 6)]
        [0.5, 1.0, 0.5]
    """

    name: str
    warmup: float
    decay: float
    final: float

    def __post_init__(self) -> None:
        check_choice("--schedule", self.name, ("constant", "cosine", "linear", "wsd"))
        shares = {"--warmup": self.warmup, "--decay": self.decay, "--final-factor": self.final}
        for flag, value in shares.items():
            check_number(flag, value, positive=flag == "--decay")
            if value > 1 or (value == 1 and flag == "--warmup"):
                raise InputError(
                    f"{flag} is a fraction between 0 and 1, such as 0.1, got {value:g}."
                )
        if self.name == "wsd" and self.warmup + self.decay > 1:
            raise InputError("--warmup and --decay add up to more than the whole run.")

    def __call__(self, share: float) -> float:
        if share < self.warmup:
            return share / self.warmup
        start = {"constant": 1.0, "wsd": 1 - self.decay}.get(self.name, self.warmup)
        if share <= start:
            return 1.0
        gone = (share - start) / (1 - start)
        left = (1 + math.cos(math.pi * gone)) / 2 if self.name == "cosine" else 1 - gone
        return self.final + (1 - self.final) * left

    def __str__(self) -> str:
        parts = [self.name, f"{100 * self.warmup:g}% warm-up" if self.warmup else "no warm-up"]
        parts += [f"{100 * self.decay:g}% decay"] if self.name == "wsd" else []
        parts += [] if self.name == "constant" else [f"down to {self.final:g}"]
        return ", ".join(parts)
