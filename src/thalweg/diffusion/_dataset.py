"""A dataset that alternates each sample with its adversarial twin."""

import math
import multiprocessing.context
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset

from thalweg._checks import check_integer, check_number, check_version
from thalweg.diffusion._ascent import Ascent, Bounds, LossFn, Radius
from thalweg.diffusion._items import Key, sample_of, with_sample
from thalweg.diffusion._refresh import TwinMaker
from thalweg.diffusion._survey import survey
from thalweg.errors import InputError

VERSION = 1
_NEVER = -1


class WildDataset(Dataset[Any]):
    """Wraps a dataset, and replaces half of its samples with adversarial twins in each epoch.

    After the warm-up, item ``i`` in epoch ``e`` is its twin when ``i + e`` is odd. The twins are
    made anew from the real samples, by :func:`worst_case`, every ``interval`` epochs. Call
    :meth:`set_epoch` before each epoch, on every rank; the training step stays as it is.

    Args:
        dataset: A map-style dataset of tensors, tuples or dicts, whose samples have one shape. It
            is read once here. Wrap fixed images or latents, and augment afterwards. Every rank
            wraps the whole dataset.
        loss_fn: Maps a collated batch to per-sample losses, as :func:`denoising_loss` does.
        epochs: The number of training epochs.
        model: It is put in eval mode for a refresh, and the batches go to its device. For DDP,
            pass the wrapper: a refresh then calls the module inside.
        key: The field to perturb. None means the tensor itself, or a tuple's first element.
        warmup: The fraction of the epochs that use only real samples.
        interval: The number of epochs between two refreshes of the twins.
        steps: See :func:`worst_case`, as for ``step_size``, ``gamma``, ``radius`` and ``clamp``.
        step_size: The step size (zeta) of the paper's update.
        gamma: The weight of the paper's penalty on the distance from the real sample.
        radius: A twin's greatest RMS shift. ``"auto"`` goes by the standard deviation of all the
            data, and None takes the paper's step.
        clamp: The range of the twins. ``"auto"`` is that of all the data.
        batch_size: The batch size of the gradient ascent.
        seed: The seed from which each batch of each refresh derives its own.
        process_group: The ranks that share a refresh. None is the default group, if there is one.

    Attributes:
        shift: The RMS of twin minus sample at the last refresh; 0 before the first.

    Raises:
        ValueError: If a sample lies outside ``clamp``, or differs in shape from the others.
        TypeError: If the samples are not floating-point tensors.

    Example:
        >>> halves = torch.full((2, 1), 0.5)
        >>> data = WildDataset(halves, torch.square, epochs=5, radius=0.25, steps=1, clamp=(0, 1))
        >>> [(data.set_epoch(epoch), data[0].item(), data[1].item()) for epoch in range(3)]
        [(False, 0.5, 0.5), (True, 0.75, 0.5), (False, 0.5, 0.75)]
    """

    def __init__(
        self,
        dataset: Any,
        loss_fn: LossFn,
        *,
        epochs: int,
        model: nn.Module | None = None,
        key: Key = None,
        warmup: float = 0.2,
        interval: int = 20,
        steps: int = 5,
        step_size: float | None = None,
        gamma: float | None = None,
        radius: Radius = "auto",
        clamp: Bounds = "auto",
        batch_size: int = 64,
        seed: int = 0,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        for name, count in (("epochs", epochs), ("interval", interval), ("batch_size", batch_size)):
            check_integer(name, count, least=1)
        check_integer("seed", seed, least=0)
        check_number("warmup", warmup)
        if warmup > 1:
            raise InputError(f"warmup must be a fraction of the epochs, 0 to 1, got {warmup!r}.")
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        ascent = Ascent(loss_fn, key, steps, step_size, gamma, radius, clamp)
        self.dataset, self.shift, self._survey = dataset, 0.0, survey(dataset, ascent)
        ascent = ascent.suited(self._survey.deviation, *self._survey.extremes)
        self._key, self._seed, self._interval = key, int(seed), int(interval)
        # Rounded first, since 0.07 * 100 is a little above 7.
        self._start = math.ceil(round(warmup * epochs, 9))
        self._maker: TwinMaker | None = TwinMaker(ascent, model, int(batch_size), process_group)
        # These tensors are in shared memory and written in place, so that running DataLoader
        # workers see the updates.
        self._twins = torch.zeros(self._survey.shape, dtype=self._survey.dtype, device="cpu")
        self._clock = torch.tensor([_NEVER, _NEVER], device="cpu")  # now, and the last refresh
        self._share()

    def __len__(self) -> int:
        return len(self._twins)

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[operator.index(index)]
        item, (epoch, refreshed) = self.dataset[index], self._clock.tolist()
        if epoch == _NEVER:
            warnings.warn(
                "set_epoch has not been called, and without it WildDataset gives only the real "
                "samples. Call it before each epoch.",
                stacklevel=2,
            )
        if epoch < self._start or refreshed == _NEVER or (index + epoch) % 2 == 0:
            return item
        # A copy, which an augmentation may change in place.
        twin = self._twins[index].to(sample_of(item, self._key).device, copy=True)
        return with_sample(item, self._key, twin)

    @torch.inference_mode(False)
    def set_epoch(self, epoch: int) -> bool:
        """Begin an epoch, counted from 0. Return whether the twins were refreshed for it."""
        check_integer("epoch", epoch, least=0)
        last, refreshed = self._clock.tolist()
        if epoch < last:
            warnings.warn(
                f"set_epoch went back from epoch {last} to {epoch}. A loader from accelerate calls "
                "it with a count of its own: call that loader's set_epoch(epoch) too.",
                stacklevel=2,
            )
        stale = refreshed == _NEVER or self._period(refreshed) != self._period(epoch)
        due = bool(epoch >= self._start and stale)
        if due:
            # An interrupted refresh leaves no twins, rather than a mix of old and new ones.
            self._clock[1] = _NEVER
            self._refresh(self._period(epoch))
            self._clock[1] = epoch
        self._clock[0] = epoch
        return due

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and a copy of the twins. It is the same on all ranks."""
        epoch, refreshed = self._clock.tolist()
        state = {"version": VERSION, "epoch": epoch, "refreshed": refreshed, "shift": self.shift}
        state |= {"shape": list(self._survey.shape), "means": self._survey.means}
        return state | {"twins": None if refreshed == _NEVER else self._twins.clone()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a saved epoch and its twins, so that they are not recomputed."""
        state = state_dict
        if "version" in state:
            check_version(state["version"], VERSION)
        if not {"version", "epoch", "refreshed", "shift", "shape", "means", "twins"} <= set(state):
            raise InputError(f"This is not a WildDataset's state: its keys are {list(state)}.")
        if not self._survey.matches(state["shape"], state["means"]):
            raise InputError(
                f"The state's twins are of other samples, or of these in another order (its shape "
                f"is {state['shape']}, and the data's {self._survey.shape}). Wrap the same data."
            )
        if state["twins"] is not None:
            self._twins.copy_(state["twins"])
        self._clock.copy_(torch.tensor([state["epoch"], state["refreshed"]]))
        self.shift = state["shift"]

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker only reads, and neither the model nor a closure should travel to it.
        spawning = multiprocessing.context.get_spawning_popen() is not None
        return vars(self) | ({"_maker": None} if spawning else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share()

    def _share(self) -> None:
        self._twins.share_memory_()
        self._clock.share_memory_()

    def _period(self, epoch: int) -> int:
        return (int(epoch) - self._start) // self._interval

    def _refresh(self, period: int) -> None:
        if self._maker is None:
            raise InputError(
                "This WildDataset came from another process, without its model and its loss. "
                "Make it in the process that trains."
            )
        shifts = self._maker.fill(self._twins, self.dataset, self._survey, (self._seed, period))
        self.shift, median = float(shifts.square().mean().sqrt()), float(shifts.quantile(0.5))
        if median < 0.01 * self._survey.deviation:
            warnings.warn(
                "The refresh moved the median sample by under 1% of the data's standard deviation, "
                "so training is almost unchanged. Leave out radius, step_size and gamma; or, if "
                "they are left out, check that the loss's gradient is finite.",
                stacklevel=4,
            )
