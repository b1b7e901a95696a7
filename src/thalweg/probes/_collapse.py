"""Neural collapse of several tasks, in one pass ("Neural Collapse in Multi-Task Learning")."""

import copy
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from thalweg._checks import check_integer, check_version
from thalweg._ranks import place_in, place_or_alone
from thalweg.errors import InputError
from thalweg.probes import _chance
from thalweg.probes import _collapse_metrics as metrics
from thalweg.probes._moments import ClassSums, Moment, Moments, Pattern, TupleSums
from thalweg.probes._task_labels import check_classes, check_labels

VERSION = 1
# With no more samples than features, this much of the means' spread may be their sampling error.
_MOST_SAMPLING_SHARE = 0.2


class CollapseProbe:
    """Measures how far each task's features have collapsed, and whether heads share directions.

    It keeps sums and no samples. A task uses the samples that are labelled for it, and the K
    classes among them. ``M`` is their means less the mean of those, ``Sw`` the covariance within
    classes, ``Sb = MᵀM / K``, and ``W`` the head's rows less their mean. All but the count are 0
    at full collapse:

    - ``task{t}/nc1``: ``tr(Sw pinv(Sb)) / K``.
    - ``task{t}/equinorm``: the standard deviation of the norms of M's rows over their mean.
    - ``task{t}/equiangular``: the mean of ``|cos(M_k, M_l) + 1 / (K - 1)|``.
    - ``task{t}/head_equinorm``, ``head_equiangular``: the same for all rows of W.
    - ``task{t}/self_duality``: ``|W / |W| - M / |M||²``, over the classes seen.
    - ``task{t}/classes_seen``: K. Under 2, all that needs the task's features is NaN.
    - ``cross/{a}-{b}``: the mean ``|cos|`` between two heads' rows. Random heads of width d have
      about ``√(2 / (π d))``, so orthogonal means well below that.
    - ``joint/within``: the variance within tuples of labels, over the mean squared norm of their
      centred means. Read this where labels are correlated, since ``nc1`` then stays above 0.
    - ``joint/feature_sum``: the mean squared distance between the directions of a tuple's mean
      and of the sum of its rows of the heads. ``joint/`` needs two tasks, and samples with all
      labels.

    Beside each measure, ``KEY_chance`` is its value under shuffled labels, or for random heads.
    With no more samples than features, noise alone sets the means far apart and at equal angles.
    Where it makes up over a fifth of their spread, the measures that need them are NaN.

    Args:
        num_classes: The number of classes of each task.
        ignore_index: The value that marks a missing label.
        max_tuples: Beyond this many distinct tuples of labels, the ``joint/`` measures are dropped,
            with a warning.

    Example:
        >>> probe, labels = CollapseProbe([2, 2]), torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
        >>> probe.update(labels.float(), labels)
        >>> found = probe.compute([torch.tensor([[0, 0], [1, 0]]), torch.tensor([[0, 0], [0, 1]])])
        >>> [round(found[key], 6) for key in ("task0/nc1", "cross/0-1", "joint/feature_sum")]
        [0.0, 0.0, 0.0]
    """

    def __init__(
        self, num_classes: Iterable[int], *, ignore_index: int = -100, max_tuples: int = 4096
    ) -> None:
        self.num_classes = check_classes(num_classes)
        check_integer("ignore_index", ignore_index, least=-(2**63))
        check_integer("max_tuples", max_tuples, least=0)
        self.ignore_index, self.max_tuples = int(ignore_index), int(max_tuples)
        self.reset()

    def reset(self) -> None:
        """Forget all samples."""
        self._classes: ClassSums | None = None
        self._tuples: TupleSums | None = None
        self._moments, self._merged = Moments(), False

    # Sums that were made in inference mode could not be added to outside it.
    @torch.inference_mode(False)
    def update(self, features: ArrayLike | Tensor, labels: ArrayLike | Tensor) -> None:
        """Add a batch of features (samples, d) with labels (samples, tasks), or (samples,) for one.

        Raises:
            ValueError: If a shape is wrong, a label is out of range or a feature is not finite.
                The probe is then unchanged.
        """
        rows = self._checked(features)
        known = check_labels(labels, self.num_classes, self.ignore_index)
        if len(known) != len(rows):
            raise InputError(
                f"features and labels must have equally many rows, got {len(rows)} and "
                f"{len(known)}."
            )
        if not len(rows):
            return
        classes = self._started(rows.shape[1])
        wide, self._merged = rows.double(), False
        with torch.autocast("cpu", enabled=False):
            self._moments.add(rows if _exact_float32() else wide, wide, known >= 0)
        classes.add(wide, known)
        if self._tuples is not None and not self._tuples.add(wide, known, 1, self.max_tuples):
            self._give_up_tuples()

    def compute(
        self, weights: Sequence[Tensor] | None = None, *, local: bool = False, chance: bool = True
    ) -> dict[str, float]:
        """Return the measures.

        Args:
            weights: Each task's head, of shape (classes, d). Without them, the keys that need a
                head are absent.
            local: In a distributed run, a probe that was not merged warns that it holds only one
                rank's samples. Pass True if that is intended.
            chance: False leaves out the chance levels, which take the eigenvalues of a (d, d)
                matrix.
        """
        heads = self._checked_heads(weights)
        if not (local or self._merged) and (place_in() or (0, 1))[1] > 1:
            warnings.warn(
                "This probe holds the samples of one rank. Call probe.gathered().compute() on "
                "every rank, or pass local=True.",
                stacklevel=2,
            )
        scatters = {key: (one, one.scatter()) for key, one in self._moments.kept.items()}
        # Tasks that share their samples share these.
        pooled = functools.cache(lambda own: metrics.pooled([scatters[key] for key in own]))
        spectrum = functools.cache(lambda own: torch.linalg.eigvalsh(pooled(own)))
        found: dict[str, float] = {}
        levels: dict[str, float] = {}
        for task in range(len(self.num_classes)):
            own, head = tuple(key for key in scatters if key[task]), heads[task] if heads else None
            measured = self._of_task(task, pooled(own) if own else None, head)
            found |= {f"task{task}/{name}": value for name, value in measured.items()}
            if chance:
                measured = self._by_chance(task, functools.partial(spectrum, own), head)
                levels |= {f"task{task}/{name}": value for name, value in measured.items()}
        for (a, first), (b, second) in itertools.combinations(enumerate(heads), 2):
            cosines = metrics.unit(first) @ metrics.unit(second).T
            found[f"cross/{a}-{b}"] = float(cosines.abs().mean())
            levels[f"cross/{a}-{b}"] = _chance.of_cosine(first.shape[1])
        if self._tuples is not None and self._tuples.places:
            tuples = self._tuples.state()
            found |= self._of_tuples(tuples, scatters, heads)
            levels["joint/within"] = _chance.of_joint_within(tuples["counts"])
            levels["joint/feature_sum"] = _chance.UNRELATED
        beside = {}
        for key, value in found.items():
            beside[key] = value
            if chance and key in levels:
                beside[f"{key}_chance"] = levels[key]
        return beside

    def nearest_class(self, features: ArrayLike | Tensor) -> Tensor:
        """Return (samples, tasks): the seen class with the nearest mean, or ``ignore_index``."""
        rows = self._checked(features)
        if self._classes is None:
            raise InputError("The probe has no samples yet. Call update() first.")
        wide = rows.to(self._classes.sums)
        found = wide.new_full(
            (len(rows), len(self.num_classes)), self.ignore_index, dtype=torch.long
        )
        for task in range(len(self.num_classes)):
            seen, _, means = self._classes.seen(task)
            if len(seen):
                centre = means.mean(0)
                found[:, task] = seen[torch.cdist(wide - centre, means - centre).argmin(1)]
        return found.to(features.device) if isinstance(features, Tensor) else found

    def merge(self, other: "CollapseProbe") -> None:
        """Add the samples of another probe, which stays as it is."""
        if not isinstance(other, CollapseProbe):
            raise InputError(f"other must be a CollapseProbe, got {type(other).__name__}.")
        self._absorb(other.state_dict())
        self._merged = True

    def gathered(self, *, process_group: "dist.ProcessGroup | None" = None) -> "CollapseProbe":
        """Return a new probe with the samples of all ranks. Every rank must call this.

        A ``DistributedSampler`` repeats samples to even out the ranks: leave those out of
        :meth:`update`, or shard by ``range(rank, len(dataset), world_size)``.
        """
        whole, state = self._empty(), self.state_dict()
        for rank in range(ranks := place_or_alone(process_group)[1]):
            # One rank at a time, so that memory does not grow with their number.
            sent = [state]
            if ranks > 1:
                dist.broadcast_object_list(sent, group=process_group, group_src=rank)
            whole._absorb(sent[0])
        whole._merged = True
        return whole

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the sums on the CPU, which loads with ``weights_only=True``."""
        state: dict[str, Any] = {"version": VERSION, "num_classes": list(self.num_classes)}
        state["moments"] = self._moments.state()
        state["classes"] = state["tuples"] = None
        if (classes := self._classes) is not None:
            state["classes"] = {
                "counts": torch.tensor(classes.counts),
                "sums": classes.sums.clone(),
            }
        if self._tuples is not None:
            state["tuples"] = self._tuples.state()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the samples by those of a saved state."""
        loaded = self._empty()
        loaded._absorb(state)
        vars(self).update(vars(loaded))

    def _empty(self) -> "CollapseProbe":
        empty = copy.copy(self)
        empty.reset()
        return empty

    @torch.inference_mode(False)
    def _started(self, width: int) -> ClassSums:
        if self._classes is None:
            self._classes = ClassSums(self.num_classes, width)
            self._tuples = TupleSums(width) if len(self.num_classes) > 1 else None
        return self._classes

    @torch.inference_mode(False)
    def _absorb(self, state: Mapping[str, Any]) -> None:
        if not {"version", "num_classes"} <= set(state):
            raise InputError("This is not the state of a CollapseProbe.")
        check_version(state["version"], VERSION)
        if tuple(state["num_classes"]) != self.num_classes:
            raise InputError(
                f"The other probe's num_classes must be {list(self.num_classes)}, got "
                f"{state['num_classes']}."
            )
        if state["classes"] is None:
            return
        sums, tuples = state["classes"]["sums"], state["tuples"]
        self._check_width("The other probe's features", sums.shape[1])
        classes = self._started(sums.shape[1])
        classes.counts += state["classes"]["counts"].cpu().numpy()
        classes.sums += sums.cpu()
        self._moments.absorb(map(Moment.from_state, state["moments"]))
        if self._tuples is not None and not (
            tuples and self._tuples.absorb(tuples, self.max_tuples)
        ):
            self._give_up_tuples()

    def _give_up_tuples(self) -> None:
        self._tuples = None
        warnings.warn(
            f"More tuples of labels were seen than max_tuples={self.max_tuples:,}, so the joint/ "
            "measures are left out. Raise it to keep them; each tuple stores a float64 vector.",
            stacklevel=4,
        )

    def _of_task(self, task: int, scatter: Tensor | None, head: Tensor | None) -> dict[str, float]:
        found = dict.fromkeys(("nc1", "equinorm", "equiangular"), math.nan)
        if head is not None:
            found["head_equinorm"], found["head_equiangular"] = metrics.frame(head)
            found["self_duality"] = math.nan
        if self._classes is None or scatter is None:
            return found | {"classes_seen": 0.0}
        seen, counts, means = self._classes.seen(task)
        if _measurable(f"task{task}/", counts, means, scatter):
            found["nc1"] = metrics.nc1(counts, means, lambda rows: ((rows @ scatter) * rows).sum())
            found["equinorm"], found["equiangular"] = metrics.frame(metrics.centred(means))
            if head is not None:
                found["self_duality"] = metrics.self_duality(means, head[seen])
        return found | {"classes_seen": float(len(seen))}

    def _by_chance(
        self, task: int, spectrum: Callable[[], Tensor], head: Tensor | None
    ) -> dict[str, float]:
        levels = dict.fromkeys(("nc1", "equinorm", "equiangular"), math.nan)
        if self._classes is not None:
            _, counts, means = self._classes.seen(task)
            if metrics.distinguishable(means):
                levels = _chance.of_features(counts, spectrum())
        return levels if head is None else levels | _chance.of_head(head)

    @staticmethod
    def _of_tuples(
        tuples: dict[str, Tensor],
        scatters: dict[Pattern, tuple[Moment, Tensor]],
        heads: list[Tensor],
    ) -> dict[str, float]:
        counts, labels = tuples["counts"], tuples["labels"]
        means, (moment, scatter) = (
            tuples["sums"] / counts[:, None],
            scatters[(True,) * len(labels.T)],
        )
        found = dict.fromkeys(["joint/within", *(["joint/feature_sum"] if heads else [])], math.nan)
        if _measurable("joint/", counts, means, scatter):
            found["joint/within"] = metrics.joint_within(counts, means, moment, scatter)
            if heads:
                found["joint/feature_sum"] = metrics.feature_sum(labels, means, heads)
        return found

    def _check_width(self, name: str, width: int) -> None:
        if self._classes is not None and width != (known := self._classes.sums.shape[1]):
            raise InputError(f"{name} must be {known} wide, like the features so far, got {width}.")

    def _checked(self, features: ArrayLike | Tensor) -> Tensor:
        """Return the features on the CPU in float32, or in float64 if they need it."""
        rows = torch.as_tensor(features, device="cpu").detach()
        if rows.ndim != 2 or not rows.shape[1] or rows.is_complex():
            raise InputError(
                f"features must be real and of shape (samples, d), got {rows.dtype} of shape "
                f"{tuple(rows.shape)}. Pool or flatten them first."
            )
        self._check_width("features", rows.shape[1])
        rows = rows.float() if rows.is_floating_point() and rows.itemsize <= 4 else rows.double()
        largest = float(torch.stack(rows.aminmax()).abs().max()) if len(rows) else 1.0
        if not math.isfinite(largest):
            row = int((~rows.isfinite()).any(1).nonzero()[0])
            raise InputError(f"features must be finite, got NaN or infinity in row {row}.")
        # Outside these bounds their squares leave float32's range.
        return rows if 1e-10 < largest < 1e14 else rows.double()

    def _checked_heads(self, weights: Sequence[Tensor] | None) -> list[Tensor]:
        """Return the heads in float64, each less its mean row."""
        if weights is None:
            return []
        given = [weights] if isinstance(weights, Tensor) and weights.ndim == 2 else list(weights)
        got = [tuple(w.shape) if hasattr(w, "shape") else type(w).__name__ for w in given]
        width = got[0][-1] if got and got[0] else 0
        width = width if self._classes is None else self._classes.sums.shape[1]
        if got != (wanted := [(count, width) for count in self.num_classes]):
            raise InputError(
                f"weights must be tensors of shapes {wanted}, got {got}. Pass each head's .weight; "
                "for a single logit w, pass torch.cat([-w, w])."
            )
        heads = [torch.as_tensor(w, device="cpu").detach().double() for w in given]
        return [metrics.centred(head) for head in heads]


def _measurable(prefix: str, counts: Tensor, means: Tensor, scatter: Tensor) -> bool:
    """Return whether the groups' means say more than noise would, and warn if samples are few."""
    if not metrics.distinguishable(means):
        return False
    samples, width = int(counts.sum()), means.shape[1]
    if samples > width:
        return True
    if (share := metrics.sampling_share(counts, means, scatter)) <= _MOST_SAMPLING_SHARE:
        return True
    warnings.warn(
        f"The {prefix} measures of the features are NaN. With {samples:,} samples of {width:,} "
        f"features, about {min(share, 1):.0%} of the spread between the means is sampling error, "
        "which looks like collapse. Add more samples.",
        stacklevel=4,
    )
    return False


def _exact_float32() -> bool:
    """Return whether float32 matrix products keep full precision, which TF32 does not."""
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:
        # torch raises here once the precision was set separately for one backend.
        return False
