import functools
import re
import runpy

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAdam, FedAvgM, FedProx
from torch import nn

from benchmarks._grid import LocalGrid, plain, record
from tests import processes
from tests.distributed import reference
from thalweg.distributed import LeastSquaresClient
from thalweg.integrations.flower import FedExProxStrategy
from thalweg.integrations.flower._arrays import _view
from thalweg.verify._kernel import server_adam, server_momentum

SHARDS, WEIGHTS = reference.shards(), [10, 20, 5, 40]
START = {"a": np.zeros((2, 5)), "b": np.zeros(5), "c": np.zeros(())}
APP = processes.ROOT / "examples/fedexprox_flower"


def flat(arrays):
    return np.concatenate([arrays[key].ravel() for key in START])


def least_squares(number, arrays, mu):
    point = reference.exact_prox(*SHARDS[number], flat(arrays), 1 / (mu or 0.2))
    reply = {"a": point[:10].reshape(2, 5), "b": point[10:15], "c": point[15]}
    return reply, WEIGHTS[number]


def backwards(number, arrays, mu):
    reply, weight = least_squares(number, arrays, mu)
    return dict(reversed(reply.items())), weight


NODES = [functools.partial(least_squares, number) for number in range(4)]


def run(strategy, nodes=NODES, start=START, rounds=6):
    result = strategy.start(grid=LocalGrid(nodes), initial_arrays=record(start), num_rounds=rounds)
    return plain(result.arrays), list(result.train_metrics_clientapp.values())


def ours(**options):
    return FedExProxStrategy(**{"gamma": 5, "fraction_evaluate": 0} | options)


@pytest.mark.parametrize("alpha", ["grads", 1.8])
def test_matches_the_weighted_reference_by_key_and_starts_afresh(alpha):
    *_, (x, _) = slow = [
        *reference.fedexprox(SHARDS, np.zeros(16), 5, alpha, [[0, 1, 2, 3]] * 6, WEIGHTS)
    ]
    strategy = ours(alpha=alpha)
    for nodes in (NODES, [functools.partial(backwards, number) for number in range(4)]):
        arrays, metrics = run(strategy, nodes)
        np.testing.assert_allclose(flat(arrays), x)
        assert [one["alpha"] for one in metrics] == pytest.approx([alpha for _, alpha in slow])
        assert {k: v.shape for k, v in arrays.items()} == {k: v.shape for k, v in START.items()}
        assert list(arrays) == list(START)


def test_polyaks_step_is_the_solvers_and_names_a_missing_loss():
    class Reporting(LocalGrid):
        def _reply(self, message):
            reply, (rows, targets) = (
                super()._reply(message),
                SHARDS[message.metadata.dst_node_id % 100],
            )
            client = LeastSquaresClient(torch.tensor(rows), torch.tensor(targets))
            loss = (
                client.value(torch.tensor(flat(plain(reply.content["arrays"])))) - client.min_value
            )
            reply.content["metrics"].update({"train_loss": float(loss) + 2, "num-examples": 1})
            return reply

    strategy = ours(alpha="stops", min_loss=2)
    result = strategy.start(grid=Reporting(NODES), initial_arrays=record(START), num_rounds=6)
    *_, (x, _) = reference.fedexprox(SHARDS, np.zeros(16), 5, "stops", [[0, 1, 2, 3]] * 6)
    np.testing.assert_allclose(flat(plain(result.arrays)), x)
    with pytest.raises(ValueError, match="'train_loss', and they report"):
        run(ours(alpha="stops"))


def test_momentum_matches_the_reference_in_each_run():
    strategy = ours(momentum=True)
    nodes = [lambda arrays, mu, node=node: (node(arrays, mu)[0], 1) for node in NODES]
    *_, x = reference.with_momentum(SHARDS, np.zeros(16), 5, [[0, 1, 2, 3]] * 6)
    for _ in range(2):
        np.testing.assert_allclose(flat(run(strategy, nodes)[0]), x)


def test_arrays_are_read_as_flower_reads_them_and_plain_ones_without_a_copy():
    square = np.arange(6.0).reshape(2, 3)
    for array in (square, square.T, square.astype(">f4"), square[:0], np.array(True)):
        view = _view(sent := Array(array))
        np.testing.assert_array_equal(view, sent.numpy(), strict=True)
    assert not _view(Array(square)).flags.writeable


def test_alpha_1_is_flowers_fedprox_with_the_same_clients():
    theirs, their_metrics = run(FedProx(proximal_mu=0.2, fraction_evaluate=0))
    arrays, metrics = run(strategy := ours(alpha=1))
    np.testing.assert_allclose(flat(arrays), flat(theirs))
    assert dict(metrics[0]) == pytest.approx({**their_metrics[0], "alpha": 1})
    assert isinstance(strategy, FedProx)


def test_sampled_nodes_match_the_reference():
    asked = []

    def node(number, arrays, mu):
        asked.append(number)
        return least_squares(number, arrays, mu)

    arrays, _ = run(ours(fraction_train=0.75), [functools.partial(node, n) for n in range(4)])
    draws = np.sort(np.reshape(asked, (6, 3))).tolist()
    *_, (x, _) = reference.fedexprox(SHARDS, np.zeros(16), 5, "grads", draws, WEIGHTS)
    np.testing.assert_allclose(flat(arrays), x)


def test_a_network_keeps_its_types_and_its_statistics_are_only_averaged():
    model, replies = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=0.9)), []
    start = plain(ArrayRecord(model.state_dict()))

    def node(number, arrays, mu):
        model.load_state_dict({key: torch.tensor(array) for key, array in arrays.items()})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(1 + 3 * number):
            optimizer.zero_grad()
            (model(torch.eye(3) / 10) - 3 * number + 1).square().mean().backward()
            optimizer.step()
        replies.append(plain(ArrayRecord(model.state_dict())))
        return replies[-1], 1

    nodes = [functools.partial(node, number) for number in (0, 1, 1)]
    arrays, _ = run(ours(alpha=2), nodes, start, 1)
    mean = {key: np.mean([reply[key] for reply in replies], 0) for key in start}
    for key, array in arrays.items():
        averaged = "running" in key or "tracked" in key
        wanted = mean[key] if averaged else 2 * mean[key] - start[key]
        np.testing.assert_allclose(array, wanted, atol=1e-6)
        assert array.dtype == start[key].dtype
    assert (2 * mean["1.running_var"] - 1 < 0).all() and arrays["1.num_batches_tracked"] == 3


def test_averaged_arrays_stay_out_of_the_norms_and_constants_stay_exact():
    start = {"w": np.zeros(2, np.float16), "mask": np.array([-np.inf, 0.1], np.float32)}
    start |= {"ids": np.array([2**62 + 1]), "on": np.array([True, False]), "n": np.uint8([9])}

    def node(side, arrays, mu):
        changed = {
            "w": np.float16([2, side]),
            "n": np.uint8([3 + side]),
            "on": np.array([False] * 2),
        }
        return arrays | changed | {"mask": arrays["mask"] + np.float32([0, 50 * side])}, 1

    nodes = [functools.partial(node, side) for side in (1, -1)]
    arrays, (metrics,) = run(ours(average_only="mask"), nodes, start, 1)
    assert metrics["alpha"] == 1.25 and arrays["w"].tolist() == [2.5, 0]
    assert arrays["mask"].tolist() == pytest.approx([-np.inf, 0.1], abs=1e-5)
    assert [arrays[key].tolist() for key in ("ids", "on", "n")] == [[2**62 + 1], [False] * 2, [3]]
    assert all(arrays[key].dtype == start[key].dtype for key in start)
    with pytest.raises(ValueError, match=r"'mask' is not finite.*average_only"):
        run(ours(), nodes, start, 1)


@pytest.mark.parametrize(
    "node",
    [
        lambda arrays, mu: 1 / 0,
        lambda arrays, mu: (arrays | {"a": arrays["a"] * np.nan}, 7),
        lambda arrays, mu: (arrays | {"a": arrays["a"] + 1, "c": np.inf}, 7),
        lambda arrays, mu: (arrays | {"a": arrays["b"]}, 7),
        lambda arrays, mu: (arrays, np.nan),
        lambda arrays, mu: (arrays, 0),
    ],
)
@pytest.mark.parametrize("average_only", [(), ("c",)])
def test_a_bad_reply_is_left_out_and_with_none_left_nothing_is_returned(node, average_only):
    strategy = ours(average_only=average_only)
    (arrays, metrics), (wanted, clean) = (
        run(strategy, n, rounds=2) for n in ([node, *NODES], NODES)
    )
    assert (flat(arrays) == flat(wanted)).all() and metrics == clean
    grid = LocalGrid([node] * 2)
    messages = strategy.configure_train(1, record(START), ConfigRecord(), grid)
    assert strategy.aggregate_train(1, iter(grid.send_and_receive(messages))) == (None, None)


def test_as_with_fedprox_clients_may_return_only_some_arrays_but_no_others():
    arrays, _ = run(ours(alpha=2), [lambda sent, mu: ({"b": sent["b"] + 1}, 1)] * 2, rounds=2)
    assert {key: array.tolist() for key, array in arrays.items()} == {"b": [4] * 5}
    with pytest.raises(ValueError, match="'0' that was not sent"):
        run(ours(), [lambda sent, mu: ({"0": sent["a"]}, 1)] * 2)


@pytest.mark.parametrize(
    "option",
    [{"gamma": 0}, {"alpha": "optimal"}, {"alpha": -1}, {"average_only": [1]}, {"min_loss": "0"}],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ours(**option)


def test_the_baselines_of_verify_are_flowers():
    pairs = [(FedAdam(eta=0.3, fraction_evaluate=0), server_adam(0.3))]
    theirs = FedAvgM(server_learning_rate=2, server_momentum=0.7, fraction_evaluate=0)
    for strategy, server in [*pairs, (theirs, server_momentum(2, 0.7))]:
        x = np.zeros(16)
        for done in range(1, 7):
            points = [reference.exact_prox(*shard, x, 5) for shard in SHARDS]
            x = x - server(x - np.average(points, 0, WEIGHTS), done)
        nodes = [
            lambda arrays, mu, n=n: (
                {"x": reference.exact_prox(*SHARDS[n], arrays["x"], 5)},
                WEIGHTS[n],
            )
            for n in range(4)
        ]
        np.testing.assert_allclose(run(strategy, nodes, {"x": np.zeros(16)})[0]["x"], x)


def test_the_example_app_on_flowers_own_runtime():
    out = processes.succeed(APP / "launch.py").stdout
    after, *alphas = re.search(r"loss \S+ -> (\S+) with alpha (\S+) (\S+)", out).groups()
    shards = [*map(runpy.run_path(str(APP / "client.py"))["shard"], range(2))]
    *_, (x, _) = slow = [*reference.fedexprox(shards, np.zeros(200), 10, "grads", [[0, 1]] * 2)]
    assert [*map(float, alphas)] == pytest.approx([alpha for _, alpha in slow], abs=1e-3)
    loss = np.mean([(A @ x - b) ** 2 / 2 for A, b in shards])
    assert float(after) == pytest.approx(loss, rel=1e-2)
