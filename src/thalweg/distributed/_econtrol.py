"""EControl with dual averaging (Gao, Rodomanov, Rack and Stich, ICLR 2026, arXiv:2510.03507)."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.distributed._compressors import (
    Compressor,
    RandK,
    ScaledSign,
    TopK,
    check_compressor,
    drawn,
    warn_if_dense_is_cheaper,
)
from thalweg.distributed._feedback import Feedback
from thalweg.distributed._link import HEADER_BYTES, Link, Status
from thalweg.distributed._prox import Prox, from_plain, to_plain
from thalweg.distributed._state import check_state
from thalweg.distributed._weights import FlatWeights
from thalweg.errors import InputError, TrainingError

STATE_VERSION = 1
_DEFAULT = TopK(0.05)


class EControl(torch.optim.Optimizer):
    """Data-parallel training of a sparse or constrained model, with compressed messages.

    Pass the bare model's parameters. ``DistributedDataParallel`` would send whole gradients first.
    With ``g_i`` the gradient of worker ``i`` and ``C`` the compressor, a step is::

        sent_i = C(g_i - h_i - eta * e_i);  h_i += sent_i;  e_i += h_i - g_i
        z -= lr * mean_i(h_i);  t += lr;  x = prox(z, t)

    The parameters are broadcast from rank 0 at the start, and only this optimizer may change them.
    Every rank must build it, make the same calls to :meth:`step` and :meth:`flush`, and save its
    own state.

    Args:
        params: Parameters, or groups with their own ``lr`` and ``prox``. Frozen ones are skipped.
        lr: The learning rate. Start from half of the one that you use for SGD.
        compressor: :class:`TopK`, :class:`RandK` or :class:`ScaledSign`, over the whole model.
        prox: :class:`L1`, :class:`GroupLasso`, :class:`Box`, :class:`Ball`, or any ``(z, t) -> x``.
            It is applied to each tensor by itself.
        eta: The fraction of its compression error that a worker feeds back each step. None means
            the compressor's default.
        feedback: The kind of error feedback: ``"econtrol"``, or ``"classic"`` for
            ``h_i = C(g_i - e_i)``, which needs less memory. ``"auto"`` chooses ``"econtrol"`` with
            :class:`ScaledSign` or when ``eta`` is given. It chooses ``"classic"`` with the sparse
            compressors, whose ``h_i`` would lag far behind a minibatch's gradient.
        local_workers: The number of workers to simulate in this process; see :meth:`step`.
        process_group: None means the default group where one is initialised, else this process.

    Attributes:
        bytes_sent: The bytes that one worker has sent in steps and flushes, headers included.
        skipped: How many steps were skipped because some worker's gradient was not finite.

    Raises:
        ValueError: If an option is out of range, or differs between the ranks.

    Example:
        >>> from thalweg.distributed import L1
        >>> x = torch.zeros(4, requires_grad=True)
        >>> options = {"compressor": TopK(0.25), "feedback": "econtrol", "prox": L1(1.0)}
        >>> optimizer = EControl([x], lr=0.2, **options)
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     ((x - torch.tensor([3.0, 0.5, -2.0, 0.0])).square().sum() / 2).backward()
        ...     optimizer.step()
        >>> x.detach().round(decimals=2).tolist()
        [2.0, 0.0, -1.0, 0.0]
    """

    # Without this, GradScaler would skip step() on a rank that overflowed, and the rest would hang.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float,
        compressor: Compressor = _DEFAULT,
        prox: Prox | None = None,
        eta: float | None = None,
        feedback: str = "auto",
        local_workers: int = 1,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        check_number("lr", lr)
        check_choice("feedback", feedback, ("auto", "econtrol", "classic"))
        check_integer("local_workers", local_workers, least=1)
        check_compressor(compressor)
        self._compressor, self._chosen = compressor, feedback != "auto"
        if not self._chosen:
            sparse = not isinstance(compressor, ScaledSign)
            feedback = "classic" if sparse and eta is None else "econtrol"
        super().__init__(params, {"lr": lr, "prox": prox})
        self._weights = weights = FlatWeights(self.param_groups)
        self._eta = _eta(eta, compressor, feedback, len(weights.z))
        self._link, self._workers = Link(process_group, weights.z.device), int(local_workers)
        self._feedback = Feedback(weights, compressor, self._workers, classic=feedback == "classic")
        self._steps = self.bytes_sent = self.skipped = 0
        self._build = {
            "compressor": {"kind": type(compressor).__name__} | dataclasses.asdict(compressor),
            "feedback": feedback,
            "local_workers": self._workers,
            "world_size": self._link.ranks,
            "parameters": weights.layout(),
        }
        self._sync_ranks(compressor)
        warn_if_dense_is_cheaper(compressor, len(weights.z), self._link.ranks, self._workers)

    @torch.no_grad()
    def _sync_ranks(self, compressor: Compressor) -> None:
        """Check that all ranks have the same settings, and broadcast rank 0's weights."""
        weights = self._weights
        tensors = [(p.shape, p.dtype) for p in weights.everyone]
        terms = [self._build, tensors, self._settings()]
        if isinstance(compressor, RandK):
            # NumPy does not promise the same draws in all of its versions.
            terms.append(drawn(compressor, len(weights.z), 0, weights.z.device)[:64].tolist())
        if not self._link.exchange(None, Status.FINE, terms)[2]:
            raise InputError(
                "The ranks built EControl with different parameters or options, or use RandK "
                "with different versions of NumPy."
            )
        self._link.broadcast(weights.z)
        for place in sorted(set(range(len(tensors))) - set(weights.trained)):
            self._link.broadcast(weights.everyone[place])
        if not weights.z.isfinite().all():
            raise InputError("params has a weight that is not finite.")
        weights.write(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raise if a group is added after construction, since the message layout is fixed."""
        if hasattr(self, "_weights"):
            raise InputError("EControl takes all of its parameter groups when it is built.")
        super().add_param_group(param_group)
        if unused := {"weight_decay", "momentum", "compressor", "eta"} & param_group.keys():
            raise InputError(
                f"A group can set lr and prox, not {min(unused)}. For weight decay, use "
                "prox=L1(0, l2=...)."
            )
        check_number("lr", param_group["lr"])
        param_group.update(lr=float(param_group["lr"]), t=0.0)
        if (prox := param_group["prox"]) is not None and (
            isinstance(prox, type) or not callable(prox)
        ):
            raise InputError(f"prox must be None or a function of (z, t), got {prox!r}.")

    @torch.no_grad()
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grads: Sequence[Tensor | None] | None = None,
    ) -> Any:
        """Exchange one message with every worker, and update the weights.

        A missing gradient counts as zero. If any worker's gradient is not finite, all workers skip
        the step.

        Args:
            closure: Computes the gradients and returns the loss, which is returned.
            grads: In place of ``.grad``, a tensor ``(local_workers, *p.shape)`` for each
                parameter, in group order.

        Raises:
            RuntimeError: On every rank, if one has died or failed, if its weights were changed from
                outside, or if the ranks' learning rates differ. The state is then unchanged.
        """
        loss, messages, failure = None, None, None
        try:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._weights.check_untouched()
            gradients = self._weights.gradients(grads, self._workers)
            scale = getattr(self, "grad_scale", None)
            messages = self._feedback.compose(gradients, scale, self._eta, self._steps)
        except Exception as error:
            failure = error
        status = Status.NOT_FINITE if messages is None else Status.FINE
        messages = self._feedback.blank() if messages is None else messages
        received, statuses = self._exchange(messages, status, failure)
        self.bytes_sent += HEADER_BYTES + messages.shape[1]
        if Status.NOT_FINITE in statuses:
            self.skipped += 1
            rank = statuses.index(Status.NOT_FINITE)
            warnings.warn(f"Rank {rank} has a non-finite gradient: step skipped.", stacklevel=4)
            return loss
        if self._steps == 0 and any(g is not None and g.to_dense().any() for g in gradients):
            _warn_if_alike(received)
        mean = self._feedback.receive(received, self._link.rank, self._eta, self._steps)
        self._steps += 1
        for group in self.param_groups:
            group["t"] += float(group["lr"])
        self._move(mean)
        return loss

    @torch.no_grad()
    def flush(self) -> None:
        """Apply the accumulated compression error, with one dense all-reduce on every rank.

        At a constant learning rate, ``z`` then equals what the same gradients would have given
        without compression, which is the point that the paper's theorem is about.
        """
        failure = None
        try:
            self._weights.check_untouched()
        except TrainingError as error:
            failure = error
        self._exchange(None, Status.FINE, failure)
        total = self._feedback.kept["owed"].sum(0)
        self._link.add_up(total)
        self._feedback.kept["owed"].zero_()
        self.bytes_sent += HEADER_BYTES + total.nbytes
        self._move(total.div_(self._link.ranks * self._workers))

    def _move(self, direction: Tensor) -> None:
        self._weights.move(direction, [float(group["lr"]) for group in self.param_groups])
        self._weights.write(self.param_groups)

    def _settings(self) -> object:
        """Return the settings that must match on all ranks for their weights to stay equal."""
        groups = [(float(g["lr"]), g["t"], to_plain(g["prox"])) for g in self.param_groups]
        return self._steps, self._eta, groups

    def _exchange(
        self, messages: Tensor | None, status: Status, failure: Exception | None
    ) -> tuple[list[Tensor], list[Status]]:
        """Take part in the exchange even after a failure, so that all ranks raise together."""
        status = status if failure is None else Status.FAILED
        received, statuses, agreed = self._link.exchange(messages, status, self._settings())
        if failure is not None:
            raise failure
        if Status.FAILED in statuses:
            rank = statuses.index(Status.FAILED)
            raise TrainingError(f"Rank {rank} failed in this step; its own error says why.")
        if not agreed:
            raise TrainingError(
                "The ranks differ in their lr, prox or number of steps. Run the same scheduler "
                "on each, and resume each from its own state of the same step."
            )
        return received, statuses

    def _buffers(self, feedback: Feedback) -> dict[int, dict[str, Tensor]]:
        """Return views of the state, keyed by the index of their parameter."""
        flat = {"z": self._weights.z} | feedback.kept
        parts = {name: self._weights.split(buffer) for name, buffer in flat.items()}
        places = enumerate(self._weights.trained)
        return {place: {name: parts[name][i] for name in flat} for i, place in places}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of this rank's state, which loads with ``weights_only=True``."""
        groups = [g | {"prox": to_plain(g["prox"])} for g in super().state_dict()["param_groups"]]
        state = {
            place: {name: view.clone() for name, view in views.items()}
            for place, views in self._buffers(self._feedback).items()
        }
        own = {"kind": "EControl", "version": STATE_VERSION, "rank": self._link.rank, **self._build}
        own |= {"eta": self._eta, "steps": self._steps}
        own |= {"bytes_sent": self.bytes_sent, "skipped": self.skipped}
        return {"state": state, "param_groups": groups, "thalweg": own}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's :meth:`state_dict`, and set the parameters from it.

        The saved ``lr``, ``prox`` and ``eta`` replace the present ones. So does the saved
        feedback, under ``feedback="auto"``.

        Raises:
            ValueError: If another rank saved it, or it was saved with other parameters, another
                compressor or feedback, or another number of workers. Nothing is changed then.
        """
        own = state_dict.get("thalweg", {})
        build, feedback = self._build, self._feedback
        if not self._chosen and own.get("feedback", build["feedback"]) != build["feedback"]:
            build, classic = build | {"feedback": own["feedback"]}, own["feedback"] == "classic"
            feedback = Feedback(self._weights, self._compressor, self._workers, classic=classic)
        check_state(own, "EControl", STATE_VERSION, build | {"rank": self._link.rank})
        saved, buffers = state_dict["param_groups"], self._buffers(feedback)
        if len(saved) != len(self.param_groups) or _shapes(state_dict["state"]) != _shapes(buffers):
            raise InputError("The state is incomplete, or has other parameter groups.")
        pairs = zip(saved, self.param_groups, strict=True)
        proxes = [from_plain(old["prox"], new["prox"]) for old, new in pairs]
        super().load_state_dict({"state": {}, "param_groups": saved})
        for group, prox in zip(self.param_groups, proxes, strict=True):
            group["prox"] = prox
        for place, views in buffers.items():
            for name, view in views.items():
                view.copy_(state_dict["state"][place][name])
        self._build, self._feedback = build, feedback
        self._eta, self._steps = own["eta"], own["steps"]
        self.bytes_sent, self.skipped = own["bytes_sent"], own["skipped"]
        self._weights.write(self.param_groups)


def _shapes(state: dict[int, dict[str, Tensor]]) -> dict[tuple[int, str], torch.Size]:
    return {(place, name): t.shape for place, kept in state.items() for name, t in kept.items()}


def _eta(eta: float | None, compressor: Compressor, feedback: str, size: int) -> float:
    default = 1.0 if feedback == "classic" else compressor.default_eta(size)
    if eta is None:
        return default
    check_number("eta", eta)
    if feedback == "classic":
        raise InputError(
            'eta has no meaning with feedback="classic", which feeds back the whole error.'
        )
    if eta > 2 * default:
        warnings.warn(
            f"eta={eta:g} is more than twice the default of {default:.3g} for {compressor}, so "
            "the error may grow without bound.",
            stacklevel=3,
        )
    return float(eta)


def _warn_if_alike(received: list[Tensor]) -> None:
    if len(received) > 1 and all(torch.equal(received[0], other) for other in received[1:]):
        warnings.warn(
            "All ranks sent the same first message. Either the model is wrapped in "
            "DistributedDataParallel, which sends whole gradients first, or they read the same "
            "rows.",
            stacklevel=5,
        )
