"""A loaded model's weights under the names, and in the layout, that its checkpoint has.

transformers renames tensors as it loads them, and fuses or splits some (the experts of a layer,
the projections of attention). Its own rules are followed here in both directions, one group of
tensors at a time.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from thalweg.finetune._model._changes import PlainWeights


class CheckpointNames:
    """Matches the names in a checkpoint with a loaded model's tensors."""

    def __init__(self, model: Any, names: list[str]) -> None:
        self._model, self._plain = model, PlainWeights(model)
        self._state = self._plain.held
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._groups = self._grouped(names)

    def _grouped(self, names: list[str]) -> dict[str, dict[str | None, list[str]]]:
        """Sort names by the tensor that they load into, and by the pattern that converts them."""
        groups: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        where = (self._model.base_model_prefix, self._state)
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(name, self._renamings, self._converters, *where)
            if target not in self._state and name in self._state:
                target, pattern = name, None
            if target in self._state:
                groups[target][pattern].append(name)
        return groups

    def _rule(self, first: str) -> Any:
        patterns = self._groups[first].keys()
        return next((r for r in self._converters if patterns & set(r.source_patterns)), None)

    def _targets(self, first: str) -> list[str]:
        """Return all of the model's tensors that one group of the checkpoint's became."""
        if (rule := self._rule(first)) is None:
            return [first]
        names = (first.replace(rule.target_patterns[0], other) for other in rule.target_patterns)
        return [name for name in dict.fromkeys(names) if name in self._state]

    def unplaced(self) -> list[str]:
        """Name the model's weights that have no place in the checkpoint."""
        weights = self._plain.parameters
        targets = (name for first in self._groups for name in self._targets(first))
        placed = {weights[name] for name in targets if name in weights}
        return [name for name, weight in weights.items() if weight not in placed]

    def load(self, read: Callable[[str, Tensor | None], Tensor]) -> None:
        """Fill the model's tensors. ``read`` gets a name, and any tensor to read it into."""
        for first, by_pattern in self._groups.items():
            for name in by_pattern.get(None, []):
                read(name, self._state[first])
            if (rule := copy.deepcopy(self._rule(first))) is None:
                continue
            for pattern, names in by_pattern.items():
                for name in names if pattern is not None else []:
                    rule.add_tensor(first, name, pattern, functools.partial(read, name, None))
            converted = rule.convert(first, model=self._model, config=self._model.config)
            for name, tensor in converted.items():
                self._state[name].copy_(tensor[0] if isinstance(tensor, list) else tensor)

    def __iter__(self) -> Iterator[tuple[str, Tensor | None]]:
        """Yield each name that the model holds with its tensor, or None if that cannot be told."""
        for first, by_pattern in self._groups.items():
            yield from ((name, self._plain[first]) for name in by_pattern.get(None, []))
            if by_pattern.keys() == {None}:
                continue
            held = {name: self._plain[name] for name in self._targets(first)}
            reverted = revert_weight_conversion(self._model, held)
            # These names may differ from the checkpoint's by a prefix, but come in the same order.
            found = self._grouped(list(reverted))[first]
            for pattern, names in by_pattern.items():
                if pattern is not None:
                    tensors = [reverted[name] for name in found[pattern]]
                    fits = len(tensors) == len(names)
                    yield from zip(names, tensors if fits else [None] * len(names), strict=True)
