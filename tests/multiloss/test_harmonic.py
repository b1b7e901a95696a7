import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.multiloss import reference
from tests.tiny import DEVICE
from thalweg.multiloss import Harmonic, _harmonic, _products
from thalweg.multiloss._rays import extreme_rays

seeds = st.integers(0, 2**31)


def draw(seed, rows, columns=40):
    """Gradients of which many conflict."""
    generator = np.random.default_rng(seed)
    shared = generator.normal(size=(rows, 3)) @ generator.normal(size=(3, columns))
    return shared + 0.3 * generator.normal(size=(rows, columns))


def update(rows, dtype=torch.float64, **options):
    jacobian = torch.tensor(np.array(rows), dtype=dtype, device=DEVICE)
    return Harmonic(**options)(jacobian).double().cpu().numpy()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def in_both_cones(rows, dtype, slack, max_rays=2000):
    """Check the update, and return whether it moves."""
    jacobian = torch.tensor(rows, dtype=dtype, device=DEVICE)
    found, weights = (t.double().cpu().numpy() for t in _harmonic.aggregate(jacobian, max_rays))
    rows = jacobian.double().cpu().numpy()
    assert weights.min() >= 0
    if found.any():
        assert np.linalg.norm(weights @ rows - found) <= 1e-6 * np.linalg.norm(found)
        assert (unit(rows) @ unit(found)).min() >= -slack
    return found.any()


@given(seeds, st.integers(1, 5))
def test_it_equals_the_brute_force(seed, size):
    rows = draw(seed, size)
    np.testing.assert_allclose(update(rows), reference.update(rows), rtol=1e-6, atol=1e-9)


@given(seeds, st.integers(3, 5))
def test_degenerate_cones_have_the_right_rays(seed, size):
    rows = np.random.default_rng(seed).integers(-1, 2, (size, 4))
    units = unit(rows[rows.any(1)])
    found, whole = extreme_rays(units @ units.T, 1e-13, 2000)
    wanted = reference.rays(units @ units.T)
    assert whole and len(found) == len(wanted)
    assert np.abs(found[:, None] - wanted).max(2).min(1).max() < 1e-8


@pytest.mark.parametrize("max_rays", [2000, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
class TestBothCones:
    @given(seeds, st.integers(2, 8))
    def test_ill_scaled(self, dtype, max_rays, seed, size):
        scales = 10.0 ** np.random.default_rng(seed).uniform(-12, 12, (size, 1))
        assert in_both_cones(draw(seed, size) * scales, dtype, 1e-6, max_rays)

    @given(seeds, st.integers(3, 7), st.sampled_from([0, 1e-7, 1e-5, 1e-3]))
    def test_rank_deficient(self, dtype, max_rays, seed, size, noise):
        generator = np.random.default_rng(seed)
        plane = generator.normal(size=(size, 2))
        rows = plane @ generator.normal(size=(2, 40)) + noise * generator.normal(size=(size, 40))
        moves = in_both_cones(rows, dtype, 1e-4, max_rays)
        angles = np.sort(np.arctan2(*plane.T))
        # With a gap of over half a turn, some direction of the plane lowers every loss.
        room = np.diff(angles, append=angles[0] + 2 * np.pi).max() - np.pi
        # At 1e-3 the least eigenvalue is near 1e-7, where a loose tolerance freezes training.
        if room > 0.01 or noise == 1e-3:
            assert moves
        elif room < -0.01 and noise == 0:
            assert not moves

    @given(seeds, st.integers(1, 4), st.floats(1e-3, 1e3))
    def test_opposed(self, dtype, max_rays, seed, others, factor):
        rows = draw(seed, 1 + others)
        assert in_both_cones(np.vstack([-factor * rows[0], rows]), dtype, 1e-4, max_rays)


@given(seeds, st.floats(1e-3, 1e3))
def test_its_closed_forms_and_symmetries(seed, factor):
    rows = draw(seed, 4)
    found = update(rows)
    np.testing.assert_allclose(update(factor * rows), factor * found, rtol=1e-7)
    np.testing.assert_allclose(unit(update(rows * [[factor], [1], [1], [1]])), unit(found), 1e-7)
    np.testing.assert_allclose(update(rows[::-1]), found, rtol=1e-7)
    for bisected in (rows[:2], np.abs(rows)):
        np.testing.assert_allclose(unit(update(bisected)), unit(unit(bisected).sum(0)), 1e-7)


@pytest.mark.parametrize("max_rays", [2000, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("seed", range(5))
def test_opposed_zero_and_parallel_rows(seed, dtype, max_rays):
    g, h = draw(seed, 2)
    for stuck in ([g, -3 * g], [g, h, -g - h], [0 * g, 0 * g]):
        assert not update(stuck, dtype, max_rays=max_rays).any()
    across = h - (h @ unit(g)) * unit(g)
    for rows, wanted in (([g, -3 * g, h], across), ([g, g], 2 * g), ([g], g), ([g, 0 * g], g)):
        miss = update(rows, dtype, max_rays=max_rays) - wanted
        assert np.linalg.norm(miss) < (1e-5 if max_rays > 1 else 1e-2) * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 1e-25),
        (torch.float32, 1e25),
        (torch.float64, 1e-200),
        (torch.float64, 1e200),
    ],
    ids=str,
)
def test_squares_beyond_the_type_s_range(dtype, scale):
    rows = draw(0, 4)
    np.testing.assert_allclose(update(rows * scale, dtype) / scale, update(rows), atol=1e-4)


def test_too_many_rays_or_losses_get_the_stand_in():
    rows = draw(1, 6)
    units = unit(rows)
    assert not extreme_rays(units @ units.T, 1e-13, 7)[1]
    exact, near = update(rows), update(rows, max_rays=7)
    assert 0.8 < unit(exact) @ unit(near) < 1 - 1e-6
    np.testing.assert_array_equal(update(rows, max_rays=2**62), exact)
    for size in (32, 33):
        assert in_both_cones(draw(2, size, 100), torch.float32, 1e-6)
        alike = np.abs(draw(2, size, 100))
        np.testing.assert_allclose(unit(update(alike)), unit(unit(alike).sum(0)), 1e-6)


def test_blocks_of_columns_change_nothing(monkeypatch):
    rows = draw(0, 3, 101)
    whole = update(rows, torch.float32), update(rows)
    monkeypatch.setattr(_products, "_CPU_BLOCK", 30)
    monkeypatch.setattr(_products, "_KERNEL_ROWS", 0)
    np.testing.assert_allclose((update(rows, torch.float32), update(rows)), whole, atol=1e-6)


@given(seeds, st.integers(1, 17), st.sampled_from([1, 7, 2048, 2049, 5000]), st.booleans())
def test_both_products_of_float32_rows_are_summed_in_float64(seed, size, width, strided):
    rows = torch.tensor(draw(seed, size, width), dtype=torch.float32, device=DEVICE)
    rows, wide = rows.T.contiguous().T if strided else rows, rows.double()
    gram, scales = _products.gram_matrix(rows)
    assert scales is None
    np.testing.assert_allclose(gram, (wide @ wide.T).cpu(), rtol=0, atol=1e-13 * gram.max())
    # In float32 these weights would cancel to nothing but rounding.
    weights = torch.zeros(size + 1, dtype=torch.float64, device=DEVICE)
    weights[0], weights[-1] = 1e6 + 1, -1e6
    torch.testing.assert_close(
        _products.weighted_sum(torch.cat([rows, rows[:1]]), weights), rows[0]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_type_and_input_are_kept_and_what_is_not_finite_shows(dtype):
    jacobian = torch.tensor(draw(0, 3), dtype=dtype, device=DEVICE)
    before, found = jacobian.clone(), Harmonic()(jacobian)
    assert (found.dtype, found.device) == (dtype, jacobian.device) and torch.equal(jacobian, before)
    for fault in (torch.nan, torch.inf):
        jacobian[1, 2] = fault
        assert Harmonic()(jacobian).isnan().all()


def test_bad_input_is_named():
    for bad in (torch.ones(3), torch.ones(0, 3), torch.ones(2, 3, dtype=torch.long)):
        with pytest.raises(ValueError, match="floating-point matrix"):
            Harmonic()(bad)
    with pytest.raises(ValueError, match="max_rays"):
        Harmonic(max_rays=0)
