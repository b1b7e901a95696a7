"""A Lightning callback that logs neural collapse metrics after each validation."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DistributedSampler

from thalweg.errors import InputError
from thalweg.integrations.lightning._private import validation_loaders
from thalweg.probes import CollapseProbe, ETFHeads


class CollapseCallback(Callback):
    """Logs a :class:`~thalweg.probes.CollapseProbe`'s measures after every validation.

    ``validation_step`` must return a mapping with ``"features"`` and ``"labels"``. The results of
    all ranks are merged, without the samples that a ``DistributedSampler`` repeats. Several loaders
    are measured separately, and their keys end in ``/dataloader_idx_N``. The sanity check logs
    nothing.

    Args:
        probe: It is emptied before each validation. Afterwards it holds the first watched loader's
            samples from all ranks, ready for ``nearest_class``.
        heads: One ``nn.Linear`` or weight for each task, or an ``ETFHeads``; or a function that
            takes the LightningModule and returns those. Without them, only features are measured.
        loaders: The indices of the validation loaders to watch; all by default.
        prefix: A prefix for every logged key, which is useful when two layers are probed.

    Attributes:
        probes: Each watched loader's probe, by its index.

    Example:
        >>> callback = CollapseCallback(CollapseProbe([10, 10]), heads=lambda module: module.heads)
    """

    def __init__(
        self,
        probe: CollapseProbe,
        *,
        heads: Any = None,
        loaders: Iterable[int] | None = None,
        prefix: str = "",
    ) -> None:
        if not isinstance(probe, CollapseProbe):
            raise InputError(f"probe must be a CollapseProbe, got {type(probe).__name__}.")
        self.probe, self.heads, self.prefix = probe, heads, prefix
        self.loaders = None if loaders is None else sorted(set(loaders))
        self.probes: dict[int, CollapseProbe] = {}
        self._repeats: dict[int, tuple[int, int]] = {}
        self._several = False

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Empty the probes, and find the batches that end in a repeated sample."""
        # trainer.val_dataloaders would go on naming fit()'s loaders during a later validate().
        fitting = trainer.state.fn == "fit"
        loop = trainer.fit_loop.epoch_loop.val_loop if fitting else trainer.validate_loop
        (loaders, sequential), count = validation_loaders(loop), loop.num_dataloaders
        # A CombinedLoader in any other mode yields one batch out of all its loaders.
        apart = sequential or count == 1
        indices = range(count if apart else 1)
        watched = list(indices) if self.loaders is None else self.loaders
        if not watched or not set(watched) <= set(indices):
            raise InputError(f"loaders must be some of {list(indices)}, got {self.loaders}.")
        self.probe.reset()
        self.probes = {index: copy.deepcopy(self.probe) for index in watched}
        self.probes[watched[0]], self._several, self._repeats = self.probe, len(indices) > 1, {}
        for index, loader in enumerate(loaders):
            if (index in watched or not apart) and (sampler := _padded(loader)) is not None:
                batches = loader.batch_sampler
                if apart and type(batches) is BatchSampler and _in_usual_order(sampler):
                    last, before = divmod(sampler.num_samples - 1, batches.batch_size)
                    self._repeats[index] = last, before + 1
                else:
                    _warn_of_repeat("the loader's batches are not the usual ones")

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Add the step's features to its loader's probe."""
        if dataloader_idx not in self.probes:
            return
        if not isinstance(outputs, Mapping) or not {"features", "labels"} <= set(outputs):
            got = list(outputs) if isinstance(outputs, Mapping) else type(outputs).__name__
            raise InputError(
                'validation_step must return a dict with "features" and "labels" for '
                f"CollapseCallback, got {got} from loader {dataloader_idx}. To watch some loaders "
                "only, pass loaders=[...]."
            )
        features, labels = outputs["features"], outputs["labels"]
        last, size = self._repeats.get(dataloader_idx, (None, 0))
        if batch_idx == last:
            if len(features) == size:
                features, labels = features[:-1], labels[:-1]
            else:
                _warn_of_repeat("validation_step does not return one row for each sample")
        self.probes[dataloader_idx].update(features, labels)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Merge the ranks and log. The sanity check only skips logging, so mistakes show early."""
        weights = self._weights(pl_module)
        for index, probe in self.probes.items():
            whole = probe.gathered()
            probe.reset()
            probe.merge(whole)
            suffix = f"/dataloader_idx_{index}" if self._several else ""
            found = {self.prefix + key + suffix: v for key, v in whole.compute(weights).items()}
            if not trainer.sanity_checking:
                # The ranks agree already, but Lightning warns unless it has averaged them.
                pl_module.log_dict(found, add_dataloader_idx=False, batch_size=1, sync_dist=True)

    def _weights(self, pl_module: Any) -> list[Tensor] | None:
        if (heads := self.heads) is None:
            return None
        if callable(heads) and not isinstance(heads, nn.Module):
            heads = heads(pl_module)
        if isinstance(heads, ETFHeads):
            return heads.weights
        if isinstance(heads, Mapping | nn.ModuleDict):
            heads = heads.values()
        elif isinstance(heads, Tensor) or not isinstance(heads, Iterable):
            heads = [heads]
        return [getattr(head, "weight", head) for head in heads]


def _padded(loader: Any) -> DistributedSampler | None:
    """Return the loader's sampler if it pads this rank with a repeat, which is always the last."""
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    sampler: Any = getattr(loader, "sampler", None) if inner is None else inner
    if not isinstance(sampler, DistributedSampler):
        return None
    samples = len(sampler.dataset)  # type: ignore[arg-type]
    return (
        sampler if len(sampler) > len(range(sampler.rank, samples, sampler.num_replicas)) else None
    )


def _in_usual_order(sampler: DistributedSampler) -> bool:
    known = (DistributedSampler.__iter__, DistributedSamplerWrapper.__iter__)
    return type(sampler).__iter__ in known


def _warn_of_repeat(cause: str) -> None:
    warnings.warn(
        f"CollapseCallback counts a sample twice: the DistributedSampler repeats one, and {cause}. "
        "Make the number of samples a multiple of the number of ranks.",
        stacklevel=2,
    )
