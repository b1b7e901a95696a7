"""Running a model's own forward pass with its costly parts swapped for lean ones.

The swaps last for one call. The model keeps its classes, hooks and state dict.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from thalweg._torch._protocols import sink_of
from thalweg.lm._head import LogitTransform, tiled_losses

IGNORED = -100


@contextlib.contextmanager
def swapped(module: object, name: str, value: object) -> Iterator[None]:
    """Give one object another value of an attribute or method, for a while."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextlib.contextmanager
def host_checkpointing_off(model: nn.Module) -> Iterator[None]:
    """Switch off Hugging Face's checkpointing, which would recompute on top of ours."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("gradient_checkpointing"):
                stack.enter_context(swapped(module, "gradient_checkpointing", False))
        yield


@contextlib.contextmanager
def sparse_embeddings(model: nn.Module) -> Iterator[None]:
    """Have each embedding whose optimizer takes sparse gradients produce one."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            plain = isinstance(module, nn.Embedding) and not module.scale_grad_by_freq
            if plain and sink_of(module.weight) is not None:  # type: ignore[arg-type]
                stack.enter_context(swapped(module, "sparse", True))
        yield


def tiled_forward(
    model: nn.Module,
    head: nn.Linear,
    transform: LogitTransform,
    inputs: dict[str, Any],
    targets: Tensor,
    keep_logits: bool = False,
) -> Tensor:
    """Return the loss of each position whose entry in ``targets`` (already shifted) is a token."""
    found: list[Tensor] = []

    def score(hidden: Tensor) -> Tensor:
        labelled = targets != IGNORED
        kept = hidden[labelled.to(hidden.device)]
        found.append(tiled_losses(kept, targets[labelled], head, transform, keep_logits))
        # One position of logits for the model to finish with. It hangs on the losses, since
        # DistributedDataParallel walks the output's graph to learn which parameters were used.
        return found[-1].sum().expand(1, 1, head.out_features).clone()

    with swapped(head, "forward", score):
        model(**inputs, use_cache=False)
    if len(found) != 1:
        raise RuntimeError(f"the head was called {len(found)} times in one pass")
    return found[0]
