"""Running a model's own forward pass with its costly parts patched to use less memory.

The patches last for one call. The model keeps its classes, hooks and state dict.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from thalweg._torch import send, sharded_modules
from thalweg.lm._head import LogitTransform, tiled_losses

IGNORED = -100


@contextlib.contextmanager
def patched(module: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute or method of one object for the duration of the context."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextlib.contextmanager
def model_checkpointing_off(model: nn.Module) -> Iterator[None]:
    """Turn off Hugging Face's gradient checkpointing, which would run on top of thalweg's."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("gradient_checkpointing"):
                stack.enter_context(patched(module, "gradient_checkpointing", False))
        yield


def labelled_places(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices in flattened ``targets`` that hold a token, and the tokens, on the CPU."""
    flat = targets.cpu().flatten()
    places = (flat != IGNORED).nonzero()[:, 0]
    return places, flat[places]


def tiled_forward(
    model: nn.Module,
    head: nn.Linear,
    transform: LogitTransform,
    inputs: dict[str, Any],
    targets: Tensor,
    keep_logits: bool = False,
) -> Tensor:
    """Return the loss of each position whose entry in ``targets`` (already shifted) is a token."""
    found, (places, labels) = list[Tensor](), labelled_places(targets)

    def score(hidden: Tensor) -> Tensor:
        if hidden.shape[:-1] != targets.shape:
            raise RuntimeError("the head was not given one hidden state for each position")
        kept = hidden.flatten(0, 1).index_select(0, send(places, hidden.device))
        found.append(tiled_losses(kept, labels, head, transform, keep_logits))
        # The model gets one position of logits to finish its pass with. They depend on the losses,
        # since DistributedDataParallel walks the output's graph to find the used parameters.
        return found[-1].sum().expand(1, 1, head.out_features).clone()

    with patched(head, "forward", score):
        out = model(**inputs, use_cache=False, return_dict=True)
    if len(found) != 1:
        raise RuntimeError(f"the head was called {len(found)} times in one pass")
    # FSDP2 gathers a module's weights for backward when the gradient passes that module's output.
    return found[0] + out.logits[..., :0].sum() if sharded_modules(model) else found[0]
