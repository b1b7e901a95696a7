import io
import itertools
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from tests.processes import ROOT
from tests.tiny import DEVICE
from thalweg.minmax import ReshuffleRomberg, _blocks

N, D = 7, 3
_generator = np.random.default_rng(0)
SLOPES = np.eye(D) + 0.4 * _generator.normal(size=(N, D, D))
SHIFTS = _generator.normal(size=(N, D))
SADDLE = np.linalg.solve(SLOPES.mean(0), SHIFTS.mean(0))
A, B = (torch.tensor(array, device=DEVICE) for array in (SLOPES, SHIFTS))
START = torch.ones(D, dtype=torch.float64, device=DEVICE)

pytestmark = pytest.mark.filterwarnings("ignore:The first and the second half")


def operator(x, idx):
    return x @ A[idx].mean(0).T - B[idx].mean(0)


def solver(function=operator, **options):
    return ReshuffleRomberg(function, START, N, **{"lr": 0.03, "batch_size": 3} | options)


def end_points(epochs, levels, order, noise, lr=0.03, size=3):
    """One chain after another, sample by sample: (epochs, levels, D)."""
    chains = []
    for step in lr * np.arange(1, levels + 1):
        generator, x, ends = torch.Generator().manual_seed(0), np.ones(D), []
        for _ in range(epochs):
            draw = (
                torch.randperm
                if order == "reshuffle"
                else lambda n, **g: torch.randint(n, (n,), **g)
            )
            batches = draw(N, generator=generator).split(size)
            for batch in batches:
                x = x - step / size * sum(SLOPES[i] @ x - SHIFTS[i] for i in batch.tolist())
            if noise:
                jolt = torch.randn(D, dtype=torch.float64, generator=generator).numpy()
                x = x + step**2 * len(batches) ** 0.5 * noise * jolt
            ends.append(x)
        chains.append(ends)
    return np.swapaxes(chains, 0, 1)


def close(found, wanted):
    np.testing.assert_allclose(found.cpu(), wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("order", "noise"), [("reshuffle", 0), ("reshuffle", 2.0), ("iid", 0)])
@pytest.mark.parametrize("levels", [1, 2, 3])
def test_it_matches_the_reference(levels, order, noise):
    weights = [[1], [2, -1], [3, -3, 1]]
    ours = solver(levels=levels, order=order, noise=noise, burn_in=5)
    ends = end_points(40, levels, order, noise)
    points = weights[levels - 1] @ ends
    close(ours.run(5).estimate(), points[4])
    close(ours.run(35).chains, ends[-1])
    close(ours.estimate(average=False), points[-1])
    close(ours.estimate(), centre := points[5:].mean(0))
    reach = stats.t.ppf(0.95, 15) * points[8:].reshape(16, 2, D).mean(1).std(0, ddof=1) / 4
    close(torch.stack(ours.interval(0.9, bias=False)), [centre - reach, centre + reach])
    if levels > 1:
        reach += np.abs(centre - weights[levels - 2] @ ends[5:, :-1].mean(0))
        close(torch.stack(ours.interval(0.9)), [centre - reach, centre + reach])
    assert ours.epoch == 40 and START.eq(1).all()


def test_each_epoch_has_a_new_order_with_the_short_batch_last():
    seen = []
    solver(lambda x, idx: seen.append(idx.tolist()) or x).run(2)
    first, second = (list(itertools.chain(*part)) for part in (seen[:3], seen[3:]))
    assert list(map(len, seen)) == [3, 3, 1] * 2 and first != second
    assert sorted(first) == sorted(second) == list(range(N))
    close(solver(batch_size=99).run(2).chains, end_points(2, 2, "reshuffle", 0, size=N)[-1])


@given(st.integers(16, 700))
def test_a_long_history_is_bounded_and_keeps_its_block_means(count):
    history, points = _blocks.History(), torch.arange(count).double()[:, None] ** 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_blocks, "_MOST_NUMBERS", 1)
        for point in points:
            history = history.plus(point)
    assert len(history.sums) <= 64 and len(history.sums) * history.width + history.pending == count
    whole, used = count - history.pending, len(history.sums) // 16 * 16 * history.width
    assert used > 0.5 * count
    close(history.block_means(), points[whole - used : whole].view(16, -1, 1).mean(1))


def test_intervals_cover_and_only_a_short_burn_in_warns():
    covered = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for seed in range(12):
            low, high = solver(lr=0.1, burn_in=60, seed=seed).run(380).interval()
            covered += ((low.cpu().numpy() <= SADDLE) & (high.cpu().numpy() >= SADDLE)).tolist()
    assert np.mean(covered) >= 0.9
    for lr, call in itertools.product((0.1, 1e-4), ("estimate", "interval")):
        with pytest.warns(RuntimeWarning, match="raise burn_in"):
            getattr(solver(lr=lr, burn_in=0).run(160), call)()


@pytest.mark.parametrize("most", [1, 2**25])
def test_the_automatic_burn_in_leaves_the_transient_out_and_resumes(most, monkeypatch):
    monkeypatch.setattr(_blocks, "_MOST_NUMBERS", most)
    auto, resumed = solver().run(333), solver()
    assert 100 < auto.burn_in < 260
    given = solver(burn_in=auto.burn_in).run(333)
    close(auto.estimate(), given.estimate().cpu())
    errors = [
        np.abs(one.estimate().cpu().numpy() - SADDLE).max()
        for one in (auto, solver(burn_in=0).run(333))
    ]
    assert errors[0] < errors[1] / 20
    resumed.load_state_dict(solver().run(100).state_dict())
    assert all(map(torch.equal, resumed.run(233).interval(), auto.interval()))


def test_chains_in_two_basins_are_not_extrapolated():
    def two_wells(x, idx):
        return x**3 - x + 0.05 * (B[idx, 0] - B[:, 0].mean()).mean()

    # The longer step jumps the barrier at once.
    parted = ReshuffleRomberg(two_wells, 3 * START[:1], N, lr=0.08).run(60)
    assert parted.chains.flatten().tolist() == pytest.approx([1, -1], abs=0.05)
    with pytest.warns(RuntimeWarning, match="have diverged from each other"):
        assert parted.estimate().item() == pytest.approx(1, abs=0.01)
    with pytest.raises(RuntimeError, match="have diverged from each other"):
        parted.interval()
    low, high = ReshuffleRomberg(two_wells, 3 * START[:1], N, lr=0.02).run(200).interval()
    assert low < 1 < high


def noisy(x, idx):
    return operator(x, idx) + torch.randn(D, device=DEVICE)


def test_resuming_is_exact_and_the_global_generator_is_left_alone(monkeypatch):
    monkeypatch.setattr(_blocks, "_MOST_NUMBERS", 1)
    before, options = torch.get_rng_state(), {"noise": 1.0, "burn_in": 3}
    whole, first = solver(noisy, seed=4, **options).run(150), solver(noisy, seed=4, **options)
    state = first.run(70).state_dict()
    first.run(3)
    torch.save(state, file := io.BytesIO())
    resumed = solver(noisy, **options)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.chains.zero_()
    assert all(map(torch.equal, resumed.run(80).interval(), whole.interval()))
    assert torch.equal(before, torch.get_rng_state())
    assert not torch.equal(whole.chains, solver(noisy, **options).run(150).chains)
    with pytest.raises(ValueError, match=r"lr=0\.03, and this solver has 0\.01"):
        solver(lr=0.01, **options).load_state_dict(state)
    with pytest.raises(ValueError, match="version 3"):
        resumed.load_state_dict(state | {"version": 3})


def test_a_state_of_version_2_carries_on():
    resumed = solver()
    resumed.load_state_dict(torch.load(ROOT / "tests/formats/v2/minmax.pt", weights_only=True))
    close(resumed.run(15).estimate(), solver().run(25).estimate().cpu())


@pytest.mark.parametrize("burn_in", [5, "auto"])
def test_a_state_of_version_1_carries_on(burn_in):
    resumed = solver(burn_in=burn_in)
    resumed.load_state_dict(torch.load(ROOT / "tests/formats/v1/minmax.pt", weights_only=True))
    close(resumed.run(15).estimate(), ([2, -1] @ end_points(25, 2, "reshuffle", 0))[5:].mean(0))


def test_divergence_and_interruption_leave_the_last_good_epoch():
    wild = solver(lambda x, idx: 1e6 * x, lr=1e-6, levels=3, batch_size=1)
    with pytest.raises(FloatingPointError, match=r"step 3e-06 \(3 x lr\)"):
        wild.run(10**4)
    calls = itertools.count()

    def failing(x, idx):
        if (call := next(calls)) == 7:
            raise KeyboardInterrupt
        return operator(x.mul_(torch.nan if call == 12 else 1), idx)

    stopped = solver(failing)
    for error, epoch in ((KeyboardInterrupt, 2), (FloatingPointError, 3)):
        with pytest.raises(error):
            stopped.run(9)
        assert stopped.epoch == epoch
    assert torch.equal(stopped.run(2).estimate(), solver().run(5).estimate())


def game(p, idx):
    u, v = p["u"].flatten(), p["v"]
    return ((B[idx, :2] - u).square().sum(1) / 2 + v * (A[idx, 0, :2] @ u)).mean() - v**2 / 2


def game_by_hand(x, idx):
    u, v, slope = x[:, :2], x[:, 2:], A[idx, 0, :2].mean(0)
    return torch.cat([u - B[idx, :2].mean(0) + v * slope, v - u @ slope[:, None]], 1)


def from_loss(loss=game, **options):
    params = {"u": nn.Parameter(START[None, :2].clone()), "v": START[2]}
    options = {"lr": 0.03, "batch_size": 3, "maximize": ["v"]} | options
    return ReshuffleRomberg.from_loss(loss, params, N, **options)


@pytest.mark.filterwarnings("error:The loss could not")
@pytest.mark.parametrize("trace", [False, True])
def test_a_loss_gives_its_operator_and_named_results(trace):
    calls = []
    ours = from_loss(lambda *given: calls.append(0) or game(*given), trace=trace, maximize="v")
    calls.clear()
    state, found = ours.run(4).state_dict(), ours.run(16).estimate()
    wanted = solver(game_by_hand).run(20).estimate().cpu()
    close(found["u"], wanted[None, :2])
    close(found["v"], wanted[2])
    assert bool(calls) != trace and ours.chains["u"].shape == (2, 1, 2)
    assert ours.interval()[0]["v"] < found["v"] < ours.interval()[1]["v"]
    resumed = from_loss(trace=trace)
    resumed.load_state_dict(state)
    assert torch.equal(resumed.run(16).estimate()["u"], found["u"])
    with pytest.raises(ValueError, match="layout"):
        from_loss(maximize=()).load_state_dict(state)


def test_what_cannot_be_traced_warns_and_is_right(monkeypatch):
    def by_list(p, idx):
        return game(p, torch.tensor(idx.tolist(), device=DEVICE))

    wanted = from_loss().run(3).estimate()["u"].cpu()
    for loss in (by_list, game):
        with pytest.warns(RuntimeWarning, match="runs untraced"):
            close(from_loss(loss, trace=True).run(3).estimate()["u"], wanted)
        monkeypatch.delattr(torch.jit, "trace", raising=False)


@pytest.mark.filterwarnings("error:The loss could not")
@pytest.mark.parametrize("trace", [False, True])
def test_dropout_is_fresh_at_each_step_and_the_same_in_all_chains(trace):
    def loss(p, idx):
        return nn.functional.dropout(p["x"], 0.5).sum()

    params = {"x": torch.zeros(64, device=DEVICE)}
    chains = ReshuffleRomberg.from_loss(loss, params, 8, lr=1, trace=trace).run(1).chains["x"]
    assert torch.equal(2 * chains[0], chains[1]) and len(chains[0].unique()) > 3
    assert chains.dtype == torch.float32


def test_a_module_s_result_loads_and_batch_statistics_are_refused():
    net = nn.Sequential(nn.Linear(D, 2), nn.BatchNorm1d(2)).to(B)

    def loss(p, idx):
        return torch.func.functional_call(net, p, B[idx]).square().mean()

    params = dict(net.named_parameters())
    with pytest.raises(ValueError, match="BatchNorm"):
        ReshuffleRomberg.from_loss(loss, params, N, lr=0.1, batch_size=3)
    assert net[1].num_batches_tracked == 0
    before = net.eval()(B).square().mean()
    found = ReshuffleRomberg.from_loss(loss, params, N, lr=0.1, batch_size=3).run(5)
    net.load_state_dict(found.estimate(), strict=False)
    assert net(B).square().mean() < before / 2
    with pytest.raises(ValueError, match="functional_call"):
        ReshuffleRomberg.from_loss(lambda p, idx: net(B[idx]).mean(), params, N, lr=0.1)


def test_bad_input_is_named():
    bad = {"lr": 0, "levels": 4, "order": "cyclic", "burn_in": -1, "noise": -1, "batch_size": 0}
    for name, value in bad.items():
        with pytest.raises(ValueError, match=name):
            solver(**{name: value})
    for call, message in [
        (lambda: ReshuffleRomberg(operator, A, N, lr=1), "flat"),
        (lambda: ReshuffleRomberg(operator, START.bfloat16(), N, lr=1), "float32 or"),
        (lambda: ReshuffleRomberg(operator, START / 0, N, lr=1), "finite"),
        (lambda: solver(lambda x, idx: x[0]).run(1), r"shape \(2, 3\), got \(3,\)"),
        (lambda: solver(levels=1).run(16).interval(), "bias=False"),
        (lambda: solver().run(16).interval(95), "between 0 and 1"),
        (lambda: from_loss(maximize=["q"]), "'q'"),
        (lambda: from_loss(lambda p, idx: p["u"]), "scalar"),
        (lambda: ReshuffleRomberg.from_loss(game, {"a": B, "b": B.float()}, N, lr=1), "one type"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="Run 6 more"):
        solver(burn_in=10).run(20).interval()
