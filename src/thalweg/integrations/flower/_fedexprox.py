"""FedExProx as a strategy of Flower's Message API."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedProx

from thalweg._checks import check_number
from thalweg.distributed.internal import Extrapolation, checked_alpha
from thalweg.errors import InputError, TrainingError
from thalweg.integrations.flower._arrays import Round

# This is Flower's own logger, which is the one that `flwr run --stream` shows.
LOG = logging.getLogger("flwr")
_Summary = Callable[[list[RecordDict], str], MetricRecord]


class FedExProxStrategy(FedProx):
    """Flower's ``FedProx`` with a longer server step. The clients stay as they are.

    Replace ``FedProx(proximal_mu=0.01)`` with ``FedExProxStrategy(gamma=100.0)``. A client reads
    ``config["proximal-mu"]``, and adds to its loss ``mu / 2`` times the squared distance from the
    arrays that it was sent. Let ``D_i`` be those arrays minus its reply, and ``D`` the weighted
    mean. The server subtracts ``alpha * D`` from the arrays. Each round's metrics include its
    ``"alpha"``.

    Args:
        gamma: ``1 / proximal_mu``.
        alpha: The server's step size. A number is a constant step, and 1 is FedProx. ``"grads"`` is
            ``mean |D_i|^2 / |D|^2``, with a cap. ``"stops"`` is Polyak's step, for problems in
            which one point brings every loss to ``min_loss``.
        loss_key: For ``"stops"``, the metric in which a client reports its loss at the arrays that
            it returns, without the proximal term.
        min_loss: For ``"stops"``, the minimum of a client's loss.
        average_only: Glob patterns of the keys of arrays that are averaged and not extrapolated, as
            integer arrays always are. An extrapolated variance, for example, could turn negative.
        momentum: With ``"grads"``, add to ``D`` just enough of the last step that the new step does
            not undo it.
        fraction_train: The fraction of the nodes that train in a round. This and the following
            options are those of Flower's ``FedAvg``.
        fraction_evaluate: The fraction of the nodes that evaluate in a round.
        min_train_nodes: The minimum number of nodes that train.
        min_evaluate_nodes: The minimum number of nodes that evaluate.
        min_available_nodes: How many nodes must be connected.
        weighted_by_key: The metric that weighs a reply.
        arrayrecord_key: The name of the arrays in a message.
        configrecord_key: The name of the settings in a message.
        train_metrics_aggr_fn: Aggregates the training metrics.
        evaluate_metrics_aggr_fn: Aggregates the evaluation metrics.

    Raises:
        ValueError: If ``gamma`` or ``alpha`` is out of range.

    Example:
        >>> FedExProxStrategy(gamma=100.0).proximal_mu
        0.01
    """

    def __init__(
        self,
        *,
        gamma: float,
        alpha: float | str = "grads",
        loss_key: str = "train_loss",
        min_loss: float = 0.0,
        average_only: Sequence[str] = ("*running_mean", "*running_var"),
        momentum: bool = False,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: _Summary | None = None,
        evaluate_metrics_aggr_fn: _Summary | None = None,
    ) -> None:
        check_number("gamma", gamma, positive=True)
        self._server = Extrapolation(checked_alpha(alpha, ("grads", "stops")), momentum=momentum)
        if not isinstance(min_loss, int | float) or not math.isfinite(min_loss):
            raise InputError(f"min_loss must be a finite number, got {min_loss!r}.")
        self._loss_key, self._min_loss = loss_key, float(min_loss)
        self._average_only = [average_only] if isinstance(average_only, str) else [*average_only]
        if not all(isinstance(pattern, str) for pattern in self._average_only):
            raise InputError(f"average_only must be patterns of keys, got {average_only!r}.")
        super().__init__(
            fraction_train=fraction_train,
            fraction_evaluate=fraction_evaluate,
            min_train_nodes=min_train_nodes,
            min_evaluate_nodes=min_evaluate_nodes,
            min_available_nodes=min_available_nodes,
            weighted_by_key=weighted_by_key,
            arrayrecord_key=arrayrecord_key,
            configrecord_key=configrecord_key,
            train_metrics_aggr_fn=train_metrics_aggr_fn,
            evaluate_metrics_aggr_fn=evaluate_metrics_aggr_fn,
            proximal_mu=1 / float(gamma),
        )
        self._sent: ArrayRecord | None = None
        self._shapes: list[tuple[str, tuple[int, ...]]] = []

    def summary(self) -> None:
        """Log the settings."""
        LOG.info(
            "\t├──> FedExProx: alpha %s, momentum %s", self._server.rule, self._server.momentum
        )
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Remember the arrays, and send them as ``FedProx`` does."""
        if server_round == 1:
            self._server = Extrapolation(self._server.rule, momentum=self._server.momentum)
        # The record is copied, since Flower's helpers may empty the one that they are given.
        self._sent = ArrayRecord(dict(arrays))
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the next arrays and the metrics, or two Nones if no reply can be used.

        A reply that failed, is not finite or has another shape is left out, and logged.
        """
        if self._sent is None:
            raise TrainingError("aggregate_train needs the arrays from configure_train.")
        answered, _ = self._check_and_log_replies(replies, is_train=True)
        if not answered:
            return None, None
        keys = next(iter(answered[0].content.array_records.values())).keys()
        sums = Round(self._sent, keys, self._average_only)
        # Replies are summed in node order, so that rounding does not depend on arrival order.
        answered.sort(key=lambda reply: reply.metadata.src_node_id)
        used = [reply.content for reply in answered if self._take(reply, sums)]
        if not used:
            return None, None
        if self._shapes != list(sums.shapes.items()):
            self._shapes, self._server.previous = list(sums.shapes.items()), None
        gaps = sum(self._weight(content) * self._gap(content) for content in used)
        gap = gaps / sums.replies.weight / self.proximal_mu
        x, alpha, _ = self._server.step(sums.x, sums.replies, gap)
        metrics = self.train_metrics_aggr_fn(used, self.weighted_by_key)
        return sums.record(x), MetricRecord({**metrics, "alpha": alpha})

    def _weight(self, content: RecordDict) -> float:
        (metrics,) = content.metric_records.values()
        return float(metrics[self.weighted_by_key])

    def _gap(self, content: RecordDict) -> float:
        """Return how far a client's loss is above the minimum, if the step rule needs that."""
        if self._server.rule != "stops":
            return 0.0
        (metrics,) = content.metric_records.values()
        if self._loss_key not in metrics:
            raise InputError(
                f'alpha="stops" needs each client\'s loss as the metric {self._loss_key!r}, and '
                f"they report {list(metrics)}. Add it, or set loss_key."
            )
        gap = float(metrics[self._loss_key]) - self._min_loss
        return 0.0 if gap < 0 else gap

    def _take(self, reply: Message, sums: Round) -> bool:
        (arrays,), node = reply.content.array_records.values(), reply.metadata.src_node_id
        weight = self._weight(reply.content)
        fault: str | None = f"its {self.weighted_by_key!r} is {weight}"
        if not math.isfinite(self._gap(reply.content)):
            fault = f"its {self._loss_key!r} is not finite"
        elif 0 < weight < math.inf:
            fault = sums.add(node, arrays, weight)
        if fault is not None:
            LOG.warning("The reply of node %s is left out: %s.", node, fault)
        return fault is None
