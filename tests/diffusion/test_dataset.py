import copy
import io
import multiprocessing
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests import processes, tiny
from tests.diffusion.reference import climbed, everything, images, network, noisy_loss
from thalweg.diffusion import WildDataset

X = images()
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def wild(loss_fn=torch.neg, data=X, **options):
    papers = {"radius": None, "clamp": (-1, 1)}
    return WildDataset(data, loss_fn, **{"epochs": 10, "interval": 3} | papers | options)


def train(model, data, epochs):
    sgd = torch.optim.SGD(model.parameters(), 0.05)
    for epoch in epochs:
        model(data(epoch).to(tiny.DEVICE)).sub(1).square().mean().backward()
        sgd.step()
        sgd.zero_grad()


def served(data):
    return lambda epoch: (data.set_epoch(epoch), everything(data))[1]


def test_a_run_matches_the_reference():
    ours, theirs, twins = network(), network(), X.clone()

    def loss_of(model):
        return lambda x: (model(x.to(tiny.DEVICE)) - x.to(tiny.DEVICE)).square()

    def by_hand(epoch):
        if epoch in (2, 5, 8):
            twins[:] = climbed(loss_of(theirs), X)
        return torch.stack([(twins if epoch >= 2 and (i + epoch) % 2 else X)[i] for i in range(6)])

    train(ours, served(data := wild(loss_of(ours), model=ours, batch_size=4)), range(10))
    train(theirs, by_hand, range(10))
    torch.testing.assert_close(tiny.weights(ours), tiny.weights(theirs))
    assert data.shift == pytest.approx((twins - X).square().mean().sqrt().item())
    assert torch.equal(data[-2], data[4]) and len(list(data)) == len(data) == 6


@pytest.mark.parametrize(
    ("warmup", "epochs", "due"),
    [(0.07, 100, [7, 10]), (0.25, 10, [3, 6, 9]), (0, 5, [0, 3, 6, 9]), (1, 11, [])],
)
def test_the_refreshes_fall_due_once(warmup, epochs, due):
    data = wild(warmup=warmup, epochs=epochs)
    assert [epoch for epoch in range(11) for _ in range(2) if data.set_epoch(epoch)] == due


@pytest.mark.parametrize("top", [1, 255])
def test_by_default_twins_move_under_a_faint_loss_and_stay_in_the_images_range(top):
    pixels = top * X.clamp(min=0) / X.max()
    data = WildDataset(pixels, lambda x: 1e-6 * x * torch.randn_like(x), epochs=5, batch_size=1)
    data.set_epoch(1)
    twins = data.state_dict()["twins"]
    assert 0 == twins.min() < twins.max() <= top and 0.2 < data.shift / pixels.std() < 0.4


def test_each_refresh_and_batch_has_its_own_noise_and_the_caller_keeps_theirs():
    def twins(seed):
        data = wild(lambda x: x * torch.randn_like(x), 0 * X, batch_size=1, seed=seed)
        return torch.cat([(data.set_epoch(e), data.state_dict()["twins"])[1] for e in (2, 7)])

    stream = torch.get_rng_state()
    assert torch.equal(twins(0), twins(0))
    assert len(torch.cat([twins(0), twins(1)]).unique(dim=0)) == 24
    assert torch.equal(torch.get_rng_state(), stream)


def test_items_keep_their_structure_and_are_safe_to_change():
    rows = [{"text": str(i), "x": x, "more": {"n": i}} for i, x in enumerate(X)]
    by_name = wild(lambda batch: -batch["x"], rows, key="x")
    by_place, bare = wild(lambda batch: -batch[0], TensorDataset(X, torch.arange(6))), wild()
    for data in (by_name, by_place, bare):
        data.set_epoch(2)
    by_name[1]["x"].zero_()
    (item, pair), twin = (by_name[1], by_place[1]), bare[1]
    assert torch.equal(item.pop("x"), twin) and item == {"text": "1", "more": {"n": 1}}
    assert type(pair) is tuple and torch.equal(pair[0], twin) and pair[1] == 1
    assert torch.equal(rows[1]["x"], images()[1]) and not torch.equal(twin, X[1])


def test_the_model_is_in_eval_mode_and_gets_each_mode_back_even_after_an_error():
    model, fail = network(lambda: nn.BatchNorm1d(8)), []
    model[2].eval()
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]

    def loss_fn(x):
        assert not any(module.training for module in model.modules())
        assert x.device == model[0].weight.device
        if fail and len(x) < 4:
            raise KeyboardInterrupt
        return model(x).square()

    data = wild(loss_fn, model=model, radius=0.1, batch_size=4)
    data.set_epoch(2)
    fail.append(True)
    with pytest.raises(KeyboardInterrupt):
        data.set_epoch(5)
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    fail.clear()
    assert torch.equal(everything(data), X) and data.set_epoch(5)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_persistent_workers_see_each_epoch_new_twins_and_a_loaded_state(start):
    context = processes.SERVER if start == "forkserver" else multiprocessing.get_context(start)
    data, seen = wild(noisy_loss(network()), interval=2), []
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(data, 2, **options)
    for epoch in range(1, 6):
        data.set_epoch(epoch)
        seen.append((data.state_dict(), torch.cat(list(loader))))
        assert torch.equal(seen[-1][1], everything(data))
    data.load_state_dict(seen[1][0])
    assert torch.equal(torch.cat(list(loader)), seen[1][1])
    assert len(torch.stack([batch for _, batch in seen]).unique(dim=0)) == 5


@pytest.mark.parametrize("stop", [1, 4, 5])
def test_resuming_equals_never_stopping(stop):
    whole, parts, file = network(), network(), io.BytesIO()
    train(whole, served(wild(noisy_loss(whole))), range(10))
    train(parts, served(first := wild(noisy_loss(parts))), range(stop))
    torch.save(first.state_dict(), file)
    file.seek(0)
    (second := wild(noisy_loss(parts))).load_state_dict(torch.load(file, weights_only=True))
    assert second.shift == first.shift and not second.set_epoch(stop - 1)
    train(parts, served(second), range(stop, 10))
    torch.testing.assert_close(tiny.weights(parts), tiny.weights(whole), rtol=0, atol=0)


def test_a_version_1_state_goes_on():
    # Never regenerate this file: add a new one.
    state = torch.load(Path(__file__).parents[1] / "formats/v1/WildDataset.pt", weights_only=True)
    (data := wild(loss_fn=lambda x: 1 / 0)).load_state_dict(state)
    twins = climbed(torch.neg, X)
    assert not data.set_epoch(4) and data.shift == pytest.approx((twins - X).norm() / 30**0.5)
    torch.testing.assert_close(everything(data)[1::2], twins[1::2])


def test_a_state_of_other_data_or_a_later_release_is_refused():
    state = wild().state_dict()
    for data, changed, message in [
        (X[:5], state, "other samples"),
        (X.flip(0), state, "another order"),
        (X, state | {"version": 2}, "version 2"),
        (X, {"weight": X}, "not a WildDataset's"),
    ]:
        with pytest.raises(ValueError, match=message):
            wild(data=data).load_state_dict(changed)
    wild(data=0.9999 * X).load_state_dict(state)


def test_it_warns_of_twins_that_barely_move_even_if_a_few_move_far():
    scales = torch.tensor([1e-3] * 4 + [10.0] * 2)[:, None]
    with pytest.warns(UserWarning, match="median sample.*radius"):
        (data := wild(lambda x: scales * x)).set_epoch(2)
    assert data.shift > 0.1 and wild(lambda x: scales * x, radius=0.2).set_epoch(2)


def test_it_warns_without_set_epoch():
    with pytest.warns(UserWarning, match="set_epoch has not been called"):
        assert torch.equal(everything(wild()), X)


def test_it_warns_of_a_random_augmentation_inside():
    class Flipped(TensorDataset):
        def __getitem__(self, index):
            return X[index].flip(0) if torch.rand(()) < 0.5 else X[index]

    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="augment after") as caught:
        wild(data=Flipped(X))
    assert caught[0].filename == __file__


def test_a_loader_from_accelerate_counts_the_epochs_and_a_reset_is_noticed():
    from accelerate.data_loader import prepare_data_loader

    loader = prepare_data_loader(DataLoader(data := wild(), 6), torch.device("cpu"), 1, 0)
    assert [torch.equal(*loader, X) for _ in range(3)] == [True, True, False]
    data.set_epoch(7)
    with pytest.warns(UserWarning, match="went back from epoch 7 to 3.*accelerate"):
        list(loader)
    with warnings.catch_warnings(action="error"):
        loader.set_epoch(7)
        list(loader)
    assert data.state_dict()["epoch"] == 7


@pytest.mark.parametrize(
    ("error", "options", "message"),
    [
        (ValueError, {"data": [*X, 9 * X[0]]}, "Item 6 has values.*outside clamp"),
        (ValueError, {"data": [*X, X[0, :2]]}, "Item 6 must have the first one's shape"),
        (ValueError, {"data": []}, "at least one"),
        (TypeError, {"data": X.long()}, "floating-point"),
        (TypeError, {"data": X.numpy()}, "got ndarray"),
        (TypeError, {"data": DataLoader(X)}, "got DataLoader"),
        (TypeError, {"model": torch.neg}, "model must"),
        (TypeError, {"loss_fn": None}, "loss_fn must"),
        (ValueError, {"warmup": 20}, "warmup must be a fraction"),
        (ValueError, {"interval": 0}, "interval must"),
        (ValueError, {"epochs": 1.5}, "epochs must"),
    ],
)
def test_bad_input_is_refused_before_the_warm_up(error, options, message):
    with pytest.raises(error, match=message):
        wild(**options)


def test_two_processes_share_a_refresh_and_train_a_unet_as_one_does():
    assert processes.succeed("-m", "tests.diffusion.ranks", ranks=2).stdout.count("equal") == 2
