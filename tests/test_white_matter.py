"""The `white` fill, on phantoms whose healthy anatomy is known."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import ndimage

from catch_mri.core.volume import Volume
from catch_mri.inference.white_matter import fill_white_matter

AIR, CSF, GREY, WHITE = range(4)
# Air, CSF, grey matter, white matter and lesion.
INTENSITIES = {
    "T1": (0, 25, 70, 100, 60),
    "T2": (0, 300, 140, 100, 190),
    "FLAIR": (0, 20, 122, 100, 170),
}
PERIVENTRICULAR, JUXTACORTICAL, DEEP = (13, 0, 0), (-25, 0, 0), (0, 19, 0)


@dataclass
class Phantom:
    scan: Volume
    noiseless: np.ndarray
    tissues: np.ndarray
    lesion: np.ndarray
    generous_mask: np.ndarray

    def fill(self, mask, seed=0):
        # Like the network's mean, this prediction is blurred and has no noise.
        blurred = ndimage.gaussian_filter(self.noiseless, 0.7 / np.diag(self.scan.affine)[:3])
        mean_fill = np.where(mask, blurred, self.scan.voxels)
        return fill_white_matter(self.scan, mask, mean_fill, np.random.default_rng(seed))


def make_phantom(
    contrast="T1",
    centres=(PERIVENTRICULAR, JUXTACORTICAL),
    spacing=(1.5, 1.5, 1.5),
    noise_sd=3.0,
    noise_sigmas=0,
    bias=0.0,
    ventricle_radius=10,
):
    """Concentric spheres: a ventricle, white matter, 4 mm of cortex, and CSF."""
    points = np.stack(np.meshgrid(*(np.arange(-39, 39, step) for step in spacing), indexing="ij"))
    radius = np.linalg.norm(points, axis=0)
    tissues = np.select(
        [radius < ventricle_radius, radius < 29, radius < 33, radius < 36], [CSF, WHITE, GREY, CSF]
    )
    distance = np.min([np.linalg.norm(points.T - centre, axis=-1).T for centre in centres], axis=0)
    lesion = (distance < 6) & (tissues == WHITE)
    intensities, gain = np.array(INTENSITIES[contrast], float), 1 + bias * points[0] / 30
    noiseless = gain * intensities[tissues]
    noise = ndimage.gaussian_filter(
        np.random.default_rng(1).normal(size=radius.shape), noise_sigmas
    )
    voxels = np.where(lesion, gain * intensities[-1], noiseless)
    voxels += (tissues != AIR) * noise * noise_sd / noise.std()
    scan = Volume(voxels.astype(np.float32), np.diag([*spacing, 1.0]))
    return Phantom(scan, noiseless.astype(np.float32), tissues, lesion, distance < 8.5)


@pytest.mark.parametrize("spacing", [(1.5, 1.5, 1.5), (1, 1, 4), (5, 1, 1)])
@pytest.mark.parametrize("contrast", INTENSITIES)
def test_lesion_becomes_white_matter_and_other_tissue_is_preserved(contrast, spacing):
    phantom = make_phantom(contrast, spacing=spacing)
    mask = phantom.generous_mask
    filled = phantom.fill(mask)

    assert filled.dtype == np.float32
    assert np.array_equal(filled[~mask], phantom.scan.voxels[~mask])
    assert filled[phantom.lesion].mean() == pytest.approx(100, abs=2.5)
    for tissue in (CSF, GREY):
        overlap = mask & (phantom.tissues == tissue)
        assert np.abs(filled - phantom.scan.voxels)[overlap].mean() < 3  # the noise SD


@pytest.mark.parametrize("contrast", INTENSITIES)
def test_intensity_follows_a_bias_field(contrast):
    phantom = make_phantom(contrast, centres=[(20, 0, 0), (-20, 0, 0)], bias=0.25)
    ratio = phantom.fill(phantom.lesion) / phantom.noiseless.clip(min=1)
    components, count = ndimage.label(phantom.lesion)
    assert count == 2
    assert ndimage.mean(ratio, components, [1, 2]) == pytest.approx([1, 1], abs=0.025)


@pytest.mark.parametrize("contrast", INTENSITIES)
def test_large_ventricle_is_not_sampled_as_white_matter(contrast):
    phantom = make_phantom(contrast, centres=[(21, 0, 0)], ventricle_radius=20)
    filled = phantom.fill(phantom.lesion)
    assert np.median(filled[phantom.lesion]) == pytest.approx(100, abs=4)


@pytest.mark.parametrize("noise_sd", [0, 2, 6])
def test_noise_has_the_scans_standard_deviation(noise_sd):
    phantom = make_phantom(centres=[DEEP], noise_sd=noise_sd)
    filled = phantom.fill(phantom.lesion)
    assert filled[phantom.lesion].std() == pytest.approx(noise_sd, rel=0.25, abs=0.3)


def test_noise_has_the_scans_autocorrelation_along_each_axis():
    phantom = make_phantom(centres=[DEEP], spacing=(1, 1, 1), noise_sigmas=(0, 1, 0))
    filled = phantom.fill(phantom.lesion)
    correlations = []
    for axis in range(3):
        pairs = phantom.lesion & np.roll(phantom.lesion, 1, axis)
        correlations.append(np.corrcoef(filled[pairs], np.roll(filled, 1, axis)[pairs])[0, 1])
    assert correlations == pytest.approx([0, np.exp(-1 / 4), 0], abs=0.15)


def test_result_depends_only_on_the_seed_and_leaves_the_input_unchanged():
    phantom = make_phantom()
    original = phantom.scan.voxels.copy()
    first, repeated, other = (phantom.fill(phantom.lesion, seed) for seed in (0, 0, 1))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert np.array_equal(phantom.scan.voxels, original)


@pytest.mark.parametrize(("gain", "offset"), [(1e-4, 0), (300, 0), (0.04, -3.9)])
def test_result_is_equivariant_to_the_intensity_scale(gain, offset):
    phantom = make_phantom()
    expected = phantom.fill(phantom.generous_mask)
    phantom.scan = Volume(gain * phantom.scan.voxels + offset, phantom.scan.affine)
    phantom.noiseless = gain * phantom.noiseless + offset
    actual = (phantom.fill(phantom.generous_mask) - offset) / gain
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize("seed", range(12))
def test_any_mask_gives_finite_values_and_changes_nothing_else(seed):
    """The masks include single voxels, background and the array's edges."""
    rng = np.random.default_rng(seed)
    phantom = make_phantom(spacing=(3, 3, 3))
    mask = np.zeros_like(phantom.lesion)
    size = rng.choice([1, 4, 20])
    mask[tuple(slice(start, start + size) for start in rng.integers(0, 26, 3))] = True
    filled = phantom.fill(mask)
    assert np.array_equal(filled[~mask], phantom.scan.voxels[~mask])
    assert 0 <= filled.min() <= filled.max() < 130


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0])
def test_masked_voxels_without_a_value_get_white_matter_and_the_predicted_csf(value):
    phantom = make_phantom()
    mask = phantom.generous_mask
    phantom.scan.voxels[mask] = value
    filled = phantom.fill(mask)
    assert np.isfinite(filled).all()
    for tissue in (CSF, WHITE):
        core = mask & ndimage.binary_erosion(phantom.tissues == tissue)
        assert np.median(filled[core]) == pytest.approx(INTENSITIES["T1"][tissue], abs=4)


@pytest.mark.parametrize("background", [np.nan, -3024])
def test_the_value_of_a_flat_background_does_not_change_the_fill(background):
    phantom, fills = make_phantom(), []
    for value in (0, background):
        phantom.scan.voxels[phantom.tissues == AIR] = value
        fills.append(phantom.fill(phantom.generous_mask)[phantom.generous_mask])
    np.testing.assert_allclose(*fills, atol=0.5)
