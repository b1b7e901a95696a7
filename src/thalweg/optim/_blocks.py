"""Splitting a model's parameters into blocks, and the order in which the blocks are updated."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from thalweg._torch import find_layers
from thalweg.errors import InputError

ORDERS = ("depth", "cyclic", "random")


def split_blocks(model: nn.Module, *, embeddings: bool) -> list[list[str]]:
    """Return the names of the trainable parameters in blocks, input side first.

    Each entry of the largest ``nn.ModuleList`` is a block. With ``embeddings``, the parameters
    registered before that list form a first block, and those after it join the last block. A shared
    parameter belongs to the block where it first appears. Without such a list, each module that has
    parameters of its own is a block, and ``embeddings=False`` leaves out ``nn.Embedding`` modules.
    """
    layers = find_layers(model)
    named = list(model.named_parameters())
    blocks: dict[object, list[str]] = {}
    if layers is None:
        tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        for name, parameter in named:
            if parameter.requires_grad and (embeddings or id(parameter) not in tables):
                blocks.setdefault(name.rpartition(".")[0], []).append(name)
        return list(blocks.values())

    depths = {
        id(p): i for i, layer in reversed(list(enumerate(layers))) for p in layer.parameters()
    }
    outside = -1
    for name, parameter in named:
        inside = id(parameter) in depths
        if inside:
            outside = max(depths.values())
        if parameter.requires_grad and (inside or embeddings):
            blocks.setdefault(depths.get(id(parameter), outside), []).append(name)
    return [blocks[depth] for depth in sorted(blocks)]  # type: ignore[type-var]


def check_blocks(model: nn.Module, blocks: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return the user's blocks without their frozen parameters. Raises if they are invalid."""
    if isinstance(blocks, str) or any(isinstance(block, str) or not block for block in blocks):
        raise InputError("blocks must be a list of non-empty lists of parameter names.")
    known = dict(model.named_parameters(remove_duplicate=False))
    names = [name for block in blocks for name in block]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"blocks names {unknown[0]!r}, which is not a parameter of the model.")
    uses = Counter(id(known[name]) for name in names)
    if repeated := [name for name in names if uses[id(known[name])] > 1]:
        raise InputError(f"blocks holds the parameter {repeated[0]!r} more than once.")
    trainable = [[name for name in block if known[name].requires_grad] for block in blocks]
    return [block for block in trainable if block]


@dataclass
class Schedule:
    """The order in which ``size`` blocks are updated.

    Under ``depth``, block ``i`` comes up every ``size + depth_bias * (size - i)`` ticks, and
    ``due`` holds each block's next tick.

    Example:
        >>> schedule = Schedule(6, "depth", depth_bias=10.0, seed=0)
        >>> [schedule.advance() for _ in range(10)]
        [5, 4, 5, 3, 2, 5, 4, 1, 5, 0]
    """

    size: int
    order: str
    depth_bias: float
    seed: int
    turns: int = 0
    due: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.due = list(self.due) or [self._period(block) for block in range(self.size)]

    def advance(self) -> int:
        """Return the block whose turn is next."""
        cycle, place = divmod(self.turns, self.size)
        self.turns += 1
        if self.order == "cyclic":
            return self.size - 1 - place
        if self.order == "random":
            # Of the random module, only random() is promised to repeat across Python versions.
            generator = random.Random(f"{self.seed}/{cycle}")
            return sorted(range(self.size), key=lambda _: generator.random())[place]
        block = self.due.index(min(self.due))
        self.due[block] += self._period(block)
        return block

    def _period(self, block: int) -> float:
        return self.size + self.depth_bias * (self.size - block)
