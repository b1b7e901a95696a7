"""How a loaded model differs from its checkpoint, and its weights with those differences undone.

An adapter wraps layers and so renames their weights, and bitsandbytes packs them. The result has
neither, so it is written from the plain weights, which are formed one at a time.
"""

import re
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from thalweg.finetune._model._quantised import dense, is_packed
from thalweg.optim.internal import stochastic_round_

_WRAPPED = re.compile(r"(?<=\.)base_layer\.")
# An adapter's own tensors, and the scales of a packed weight.
_NO_WEIGHT = re.compile(r"\.lora_(A|B|experts)\.|\.weight\.")


@dataclass
class Changes:
    """What loading and LoRA did to a model, which its export must know.

    Attributes:
        quantised_source: Whether the checkpoint is quantised, so the result has other tensors.
        inexact: Whether loading merged an adapter into the weights, or quantised them.
        token_rows: By the name of a vocabulary matrix's module, the rows that are not the source's.
        wrapper: peft's model, while adapters are attached.
        adapter: The trained adapter's configuration and tensors, once training is over.
    """

    quantised_source: bool = False
    inexact: bool = False
    token_rows: dict[str, set[int]] = field(default_factory=dict)
    wrapper: Any = None
    adapter: tuple[Any, dict[str, Tensor]] | None = None


def changes_of(model: Any) -> Changes:
    """Return the :class:`Changes` that are stored on a model."""
    return vars(model).setdefault("thalweg_changes", Changes())


def note_token_rows(model: Any, table: Tensor, tokens: list[int]) -> None:
    """Remember that some rows of the embedding or of the head were replaced."""
    embedding = model.get_input_embeddings()
    owner = embedding if embedding.weight is table else model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is owner)
    changes_of(model).token_rows.setdefault(name, set()).update(tokens)


class PlainWeights:
    """A model's tensors by the names that they have without adapters.

    Attributes:
        held: The tensors as the model holds them; a 4-bit one is a ``meta`` tensor with no values.
        parameters: The identity of each parameter, which tied ones share.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._packed = model, dict[str, str]()
        self.held: dict[str, Tensor] = _by_plain_name(model.state_dict())
        named = _by_plain_name(dict(model.named_parameters(remove_duplicate=False)))
        self.parameters = {name: id(parameter) for name, parameter in named.items()}
        for name, weight in named.items():
            if is_packed(weight):
                self._packed[name] = name.removesuffix(".weight")
                shape = weight.quant_state.shape[:: -1 if self._is_transposed(name) else 1]
                self.held[name] = torch.empty(shape, dtype=model.dtype, device="meta")

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        """Return a tensor's values. A packed weight has its adapter added."""
        if name not in self._packed:
            return self.held[name]
        layer = self._model.get_submodule(self._packed[name])
        exact = dense(layer.weight).float()
        if hasattr(layer, "lora_A"):
            exact += layer.get_delta_weight("default").float()
        exact = exact.T.contiguous() if self._is_transposed(name) else exact
        if self._model.dtype == torch.float32:
            return exact
        rounded = torch.empty_like(exact, dtype=self._model.dtype)
        stochastic_round_(rounded, exact, (zlib.crc32(name.encode()),))
        return rounded

    def _is_transposed(self, name: str) -> bool:
        layer = self._model.get_submodule(self._packed[name])
        return getattr(getattr(layer, "base_layer", layer), "source_cls", None) is Conv1D


def _by_plain_name(tensors: dict[str, Any]) -> dict[str, Any]:
    return {_WRAPPED.sub("", name): t for name, t in tensors.items() if not _NO_WEIGHT.search(name)}
