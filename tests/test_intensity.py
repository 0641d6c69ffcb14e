"""Intensity scaling and noise matching."""

import numpy as np
import phantoms
import pytest

from catch_mri.core.config import Encoding
from catch_mri.imaging.intensity import estimate_foreground, measure_scale
from catch_mri.inference.noise_matching import add_matched_noise

BRAIN, MASK = phantoms.make_brain(), phantoms.make_sphere()
ROBUST = Encoding(scale="robust")


@pytest.mark.parametrize("padding", [-3024, -1024, -32768, 32767])
@pytest.mark.parametrize("region", ["background", "corners", "one slice"])
def test_padding_does_not_change_the_unit_intensities(padding, region):
    padded = BRAIN.copy()
    if region == "background":
        padded[BRAIN == 0] = padding
    else:
        padded[np.s_[:, [0, -1]] if region == "corners" else np.s_[1]] = padding
    scale = measure_scale(padded, MASK, ROBUST)
    unpadded = np.where(padded == padding, 0, BRAIN)
    expected = measure_scale(unpadded, MASK, ROBUST).to_unit(unpadded)
    np.testing.assert_array_equal(scale.to_unit(padded), expected)
    assert scale.from_unit(np.zeros(1))[0] == (padding if region == "background" else 0)


@pytest.mark.parametrize("blend", [0, 0.5, 0.9])
@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1, -200), (0.003, -0.8)])
def test_padding_is_found_in_a_signed_or_resampled_scan(gain, offset, blend):
    air = np.random.default_rng(0).rayleigh(0.01 * BRAIN.max(), BRAIN.shape)
    scan = (gain * np.maximum(BRAIN, air) + offset).astype(np.float32)
    padded = scan.copy()
    padded[0], padded[1] = -3024, -3024 * blend + scan[1] * (1 - blend)
    actual, expected = (measure_scale(v, MASK, ROBUST).to_unit(v) for v in (padded, scan))
    np.testing.assert_allclose(actual[2:], expected[2:], atol=0.01)
    assert not actual[0].any()


@pytest.mark.parametrize("mean", [0.05, 0.12, 0.2, 0.5])
def test_the_background_of_a_normalised_scan_is_no_padding(mean):
    normalised = BRAIN / BRAIN.max() - mean
    actual, expected = (measure_scale(v, MASK, ROBUST).to_unit(v) for v in (normalised, BRAIN))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("background", [np.nan, -np.inf])
@pytest.mark.parametrize("border", [0, 1, 3])
def test_a_background_that_is_not_finite_is_empty_whatever_the_corners_hold(background, border):
    inner = (slice(border, -border or None),) * 3
    scan = np.pad(np.where(BRAIN > 0, BRAIN, background)[inner], border)
    reference = np.pad(BRAIN[inner], border)
    actual, expected = (measure_scale(v, MASK, ROBUST).to_unit(v) for v in (scan, reference))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("transform", [lambda v: v, lambda v: v / 50 - 1, lambda v: v + 1000])
def test_the_foreground_is_the_brain_on_any_scale(transform):
    np.testing.assert_array_equal(estimate_foreground(transform(BRAIN), MASK), BRAIN > 0)


@pytest.mark.parametrize(("around", "inside"), [(0.04, 0), (0.04, 0.03), (0.02, 0.02), (0, 0)])
@pytest.mark.parametrize("thickness", [1, 4])
def test_a_fill_gets_the_noise_around_it(around, inside, thickness):
    shape, rng = (95, 96, 64), np.random.default_rng(0)
    mask = phantoms.make_sphere((48, 48, 32), 20, shape)
    unit = rng.normal(0.8, np.where(mask, inside, around)).astype(np.float32)
    # Anatomy changes freely between thick slices, and must not count as noise.
    anatomy = (thickness > 1) * ~mask * rng.normal(0, 0.1, (95, 1, 64)).astype(np.float32)
    unit += anatomy
    unit[:, :, :20] = 0
    noisy = add_matched_noise(unit, mask, np.array([1, 1, thickness]), seed=0)
    assert noisy[mask & (unit > 0)].std() == pytest.approx(around, rel=0.08, abs=1e-6)
    assert not noisy[unit == 0].any()
