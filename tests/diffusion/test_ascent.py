import collections
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests import tiny
from tests.diffusion.reference import climbed, images, network, noisy_loss
from thalweg import diffusion

X = images().to(tiny.DEVICE)
worst_case = functools.partial(diffusion.worst_case, radius=None, clamp=(-1, 1))


@pytest.mark.parametrize(
    "options",
    [{}, {"step_size": 0.2, "gamma": 3.0, "seed": 7}, {"radius": 0.2, "steps": 3}, {"clamp": None}],
    ids=str,
)
def test_it_matches_the_reference(options):
    loss_fn = noisy_loss(network())
    twins = worst_case(loss_fn, X, **options)
    torch.testing.assert_close(twins, climbed(loss_fn, X, **options))
    assert not twins.requires_grad and (twins - X).abs().max() > 0.05


def test_the_defaults_follow_the_data_and_the_papers_options_choose_its_step():
    x, loss_fn = 5 + X, noisy_loss(network())
    own = {"radius": 0.4 * x.std(correction=0).item(), "clamp": (x.min().item(), x.max().item())}
    torch.testing.assert_close(diffusion.worst_case(loss_fn, x), climbed(loss_fn, x, **own))
    wanted = climbed(loss_fn, x, gamma=2.0, clamp=own["clamp"])
    torch.testing.assert_close(diffusion.worst_case(loss_fn, x, gamma=2.0), wanted)


def test_a_linear_loss_gives_the_closed_form():
    twins = worst_case(lambda x: 2 * x.sum(1), X, step_size=0.1, gamma=3.0, clamp=None)
    torch.testing.assert_close(twins, X + 2 / 3 * (1 - 0.7**5))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_a_radius_ignores_the_scale_of_the_loss_and_a_flat_sample_stays(scale):
    x, weights = X.float(), torch.arange(6, device=X.device)[:, None] * scale
    moved = worst_case(lambda z: weights * z, x, radius=0.2, clamp=None) - x
    torch.testing.assert_close(moved, 0.2 * (weights > 0).expand_as(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_without_gradients_and_leaves_no_trace(mode):
    model = network()
    model[0].weight.grad = kept = torch.ones_like(model[0].weight)
    expected, stream = worst_case(noisy_loss(model), X), torch.get_rng_state()
    with mode():
        x = X.clone()
        assert torch.equal(worst_case(noisy_loss(model), x), expected)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), stream)
    assert model[0].weight.grad is kept and (kept == 1).all() and model[0].bias.grad is None


def test_small_steps_add_up_in_bfloat16():
    x, seen = torch.full((2, 3), 0.5, dtype=torch.bfloat16, device=X.device), set()
    twins = worst_case(lambda z: seen.add(z.dtype) or z, x, steps=32, step_size=2**-10, gamma=0)
    assert seen == {twins.dtype} == {torch.bfloat16} and (twins == 0.5 + 2**-5).all()


@pytest.mark.parametrize("options", [{"step_size": 0.1}, {"radius": 0.5}], ids=str)
def test_a_sample_whose_gradient_turns_infinite_is_kept_as_it_came(options):
    x = torch.tensor([[-0.05, -0.9], [-0.9, -0.9]], device=X.device)
    twins = worst_case(lambda z: z * torch.where(z > 0, torch.inf, 1.0), x, **options)
    assert torch.equal(twins[0], x[0]) and (twins[1] > -0.6).all()


def test_the_key_picks_the_field_and_the_batch_is_left_alone():
    pair, expected = collections.namedtuple("Pair", "sign image"), worst_case(torch.neg, X)
    for batch, key, loss_fn in [
        ((X, -1), None, lambda b: b[0] * b[1]),
        ([-1, X], 1, lambda b: b[0] * b[1]),
        (pair(-1, X), "image", lambda b: b.sign * b.image),
        ({"image": X, "sign": -1}, "image", lambda b: b["sign"] * b["image"]),
    ]:
        assert torch.equal(worst_case(loss_fn, batch, key=key), expected)
        assert any(v is X for v in (batch.values() if isinstance(batch, dict) else batch))


def test_reentrant_checkpointing_is_refused_by_name_and_the_other_kind_works():
    loss_fn = noisy_loss(network())
    twins = worst_case(lambda x: checkpoint(loss_fn, x, use_reentrant=False), X)
    torch.testing.assert_close(twins, worst_case(loss_fn, X))
    with pytest.raises(RuntimeError, match=r"Re-entrant.*use_reentrant=False"):
        worst_case(lambda x: checkpoint(loss_fn, x, use_reentrant=True), X)


@pytest.mark.parametrize(
    ("loss_fn", "batch", "options", "message"),
    [
        (torch.mean, X, {}, "mean over the batch"),
        (lambda x: x.mean(0), X, {}, r"each of the 6 samples, got shape \[5\]"),
        (lambda x: x.detach(), X, {}, "does not depend"),
        (lambda b: b[1].requires_grad_(), (X, X.clone()), {}, "does not depend"),
        (torch.neg, 127.5 * (X + 1), {}, "outside clamp.*leave clamp out"),
        (torch.neg, X / 0, {"clamp": None}, "NaN or infinity"),
        (torch.neg, {"a": X}, {}, r"key must be one of the fields \['a'\]"),
        (torch.neg, (X,), {"key": 1}, "key must be a position"),
        (torch.neg, X, {"key": 0}, "key must be None"),
        (torch.neg, X, {"clamp": (1, -1)}, "clamp must"),
        (torch.neg, X, {"clamp": 1}, "clamp must"),
        (torch.neg, X, {"steps": 0}, "steps must"),
        (torch.neg, X, {"radius": -1}, "radius must"),
        (torch.neg, X, {"gamma": float("nan")}, "gamma must"),
    ],
)
def test_bad_input_is_refused(loss_fn, batch, options, message):
    with pytest.raises(ValueError, match=message):
        worst_case(loss_fn, batch, **options)


def test_integer_samples_are_refused():
    with pytest.raises(TypeError, match=r"torch\.uint8.*127\.5"):
        worst_case(torch.neg, X.byte())
