"""Every private part of Lightning that thalweg uses.

``tests/test_private.py`` reports any of them that a new release moves.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

_STAGES = ("ready", "started", "processed", "completed")


def replaces_samplers(trainer: Any) -> bool:
    """Return the trainer's ``use_distributed_sampler``."""
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def validation_loaders(loop: Any) -> tuple[list[Any], bool]:
    """Return a validation loop's loaders, and whether it goes through them one after another."""
    return loop._combined_loader.flattened, loop._is_sequential


@contextlib.contextmanager
def counted_step(module: Any, optimizer: Any) -> Iterator[None]:
    """Count a step that bypasses Lightning's wrapper, and run ``on_before_optimizer_step``.

    The hooks run when ``optimizer.base_optimizer`` steps.
    """
    wrapper, plugin = module.optimizers(), module.trainer.precision_plugin
    wrapper._on_before_step()
    with optimizer.base_optimizer.register_step_pre_hook(
        lambda *_: plugin._after_closure(module, optimizer)
    ):
        yield
    wrapper._on_after_step()


def rewind(loop: dict[str, Any], step: int, batches: int) -> None:
    """Put a saved loop in the middle of its one epoch, after this many batches.

    It may have been saved within a step, or on other devices. After an early stop, Lightning also
    counts the epoch as over, and would not continue training.
    """
    for span in ("total", "current"):
        loop["epoch_loop.batch_progress"][span] = dict.fromkeys(_STAGES, batches)
        loop["epoch_progress"][span] = dict(zip(_STAGES, (1, 1, 0, 0), strict=True))
    loop["epoch_loop.batch_progress"]["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
