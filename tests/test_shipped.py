"""The shipped weights, on the MNI template: a brain that they were not trained on."""

import numpy as np
import phantoms
import pytest
import tiny
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from catch_mri.core.config import load_config
from catch_mri.imaging.filters import interpolate_holes
from catch_mri.inference.engine import inpaint_volume
from catch_mri.models.weights import DEFAULT_WEIGHTS_PATH, load_model
from catch_mri.workflows.demo import load_template

parametrize_fills = pytest.mark.parametrize("name", ["mean", "anatomy"])


@pytest.fixture(scope="module")
def model():
    return load_model(None, tiny.CPU)


@pytest.fixture(scope="module")
def brain():
    return load_template().to_volume()


def make_sphere(brain, millimetres, radius):
    centre = apply_affine(np.linalg.inv(brain.affine), millimetres)
    return phantoms.make_sphere(centre, radius, brain.voxels.shape)


def darken_region(brain, region, share):
    return type(brain)(np.where(region, share * brain.voxels, brain.voxels), brain.affine)


def test_the_file_is_small_and_matches_its_preset(model):
    assert DEFAULT_WEIGHTS_PATH.stat().st_size <= 15 * 2**20
    assert model.config == load_config("fast").model
    assert sum(run["steps"] for run in model.history) > 1000


@parametrize_fills
def test_cortex_comes_back_with_under_half_the_error_of_a_smooth_fill(model, brain, name):
    hole = make_sphere(brain, (-40, -10, 10), 16)
    filled = inpaint_volume(brain, hole, model, model.config.fills[name]).voxels
    smooth = interpolate_holes(
        torch.from_numpy(brain.voxels * ~hole), torch.from_numpy(~hole)
    ).numpy()
    ours, theirs = (np.square(each - brain.voxels)[hole].mean() for each in (filled, smooth))
    assert ours < theirs / 2


@parametrize_fills
def test_a_dark_rim_outside_the_mask_does_not_grow_back(model, brain, name):
    mask, rim = (make_sphere(brain, (-26, -12, 35), radius) for radius in (4, 5))
    lesioned = darken_region(brain, rim, 0.7)
    filled = inpaint_volume(lesioned, mask, model, model.config.fills[name]).voxels
    assert filled[mask].mean() == pytest.approx(brain.voxels[mask].mean(), rel=0.05)


def test_a_ventricle_keeps_its_size_beside_a_tightly_masked_lesion(model, brain):
    mask, rim = (make_sphere(brain, (-18, -14, 26), radius) for radius in (7, 8))
    filled = inpaint_volume(
        darken_region(brain, rim, 0.75), mask, model, model.config.fills["mean"]
    ).voxels
    csf = 0.55 * brain.voxels[mask].max()
    assert (filled[mask] < csf).sum() == pytest.approx((brain.voxels[mask] < csf).sum(), 0.15)


@parametrize_fills
def test_no_rim_shows_through_the_mirror(model, brain, name):
    mask, rim = (
        make_sphere(brain, (-26, -12, 35), r) | make_sphere(brain, (26, -8, 35), r) for r in (4, 6)
    )
    scans = (darken_region(brain, rim, share) for share in (0.8, 0.5))
    faint, dark = (inpaint_volume(scan, mask, model, model.config.fills[name]) for scan in scans)
    np.testing.assert_allclose(dark.voxels[mask], faint.voxels[mask], rtol=0.005)
    assert np.abs(dark.voxels[mask] / faint.voxels[mask] - 1).mean() < 0.002


@parametrize_fills
def test_the_background_of_a_stripped_scan_stays_exactly_empty(model, brain, name):
    hole = make_sphere(brain, (-68, -20, 10), 14)
    filled = inpaint_volume(brain, hole, model, model.config.fills[name]).voxels
    assert (filled[hole & (brain.voxels == 0)] == 0).mean() > 0.75
    assert not filled[make_sphere(brain, (-79, -20, 10), 2)].any()


def test_a_partial_volume_border_does_not_close_the_sulci(model, brain):
    mask = make_sphere(brain, (-42, -15, 12), 22)
    opacity = 0.3 * ndimage.binary_dilation(mask)
    blended = brain.voxels + opacity * (np.median(brain.voxels[mask]) - brain.voxels)
    scan = type(brain)(blended.astype(np.float32), brain.affine)
    fills = [inpaint_volume(v, mask, model, model.config.fills["anatomy"]) for v in (brain, scan)]
    csf_level = 0.6 * brain.voxels[mask].max()
    expected, actual = ((fill.voxels[mask] < csf_level).sum() for fill in fills)
    assert actual == pytest.approx(expected, rel=0.1)


def test_a_t2_is_filled_at_its_own_intensity(model, brain):
    t1 = brain.voxels / brain.voxels.max()
    t2 = np.interp(t1, [0, 0.05, 0.3, 0.66, 0.9], [0, 1, 1, 0.5, 0.33]).astype(np.float32)
    mask = make_sphere(brain, (-40, -10, 10), 18)
    filled = inpaint_volume(type(brain)(t2, brain.affine), mask, model, model.config.fills["mean"])
    assert filled.voxels[mask].mean() == pytest.approx(t2[mask].mean(), rel=0.04)
