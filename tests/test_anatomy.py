"""What makes a fill look like its scan: a donor's anatomy, a kept outline, and no lesion's rim."""

import numpy as np
import phantoms
import pytest
import tiny
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from catch_mri.core.volume import Volume
from catch_mri.imaging.conform import conform_volume
from catch_mri.imaging.filters import (
    build_affine_grid,
    dilate_by_radius,
    dilate_voxels,
    sharpen_volume,
)
from catch_mri.imaging.geometry import Window
from catch_mri.imaging.intensity import EMPTY_LEVEL
from catch_mri.imaging.symmetry import fit_mirror
from catch_mri.imaging.template import align_template, load_template
from catch_mri.imaging.warping import compose_warp, fit_warp
from catch_mri.inference.border import find_blended_components
from catch_mri.inference.conditioning import ConditioningBuilder
from catch_mri.inference.donors import transplant_anatomy
from catch_mri.inference.engine import inpaint_volume
from catch_mri.inference.rims import find_rims

MODEL = tiny.build_config(tiny.GUIDED).model
CONTRASTS = {"t1": ([0, 1], [0, 1]), "t2": ([0, 0.05, 0.3, 0.9], [0, 1, 1, 0.3])}


def pose_template(contrast, degrees, shift):
    """The template as a smaller, rotated brain, and the affine back to the template."""
    matrix = 1.08 * Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    template = np.interp(load_template(), *CONTRASTS[contrast]).astype(np.float32)
    centre = np.array(template.shape) / 2
    to_template = from_matvec(matrix, centre - matrix @ centre + shift)
    return ndimage.affine_transform(template, to_template, order=1), to_template


@pytest.mark.parametrize("contrast", CONTRASTS)
def test_the_template_is_aligned_to_a_rotated_brain_past_a_large_mask(contrast):
    scan, expected = pose_template(contrast, (20, -6, 9), (3, -5, 4))
    mask = phantoms.make_sphere((98, 130, 95), 28, scan.shape)
    actual = align_template(fit_mirror(torch.from_numpy(scan * ~mask), torch.from_numpy(mask)))
    points = np.argwhere(mask)[::50]
    errors = np.linalg.norm(apply_affine(actual, points) - apply_affine(expected, points), axis=1)
    assert errors.mean() < 2


@pytest.mark.parametrize(
    ("contrast", "centre"), [("t1", (60, 105, 95)), ("t1", (98, 125, 92)), ("t2", (98, 125, 92))]
)
def test_a_donor_restores_the_anatomy_that_the_mean_blurred(contrast, centre):
    """The first mask has a contralateral donor; those on the midline need the template."""
    truth, _ = pose_template(contrast, (5, 0, 3), (0, 0, 0))
    mask = phantoms.make_sphere(centre, 18, truth.shape)
    scan = conform_volume(Volume(truth, np.eye(4)), mask, MODEL, tiny.CPU)
    truth, window = scan.scale.to_unit(truth), Window(tuple(np.subtract(centre, 32)), (64,) * 3)
    truth, mask = (window.extract(torch.from_numpy(a), "edge").numpy() for a in (truth, mask))
    mean = np.where(mask, ndimage.gaussian_filter(truth, 3), truth)
    conditioning = ConditioningBuilder.from_scan(scan, MODEL)
    uncertainty = torch.full(mean.shape, 0.15)
    filled = transplant_anatomy(conditioning, window, torch.from_numpy(mean), uncertainty).numpy()
    core = ndimage.binary_erosion(mask, iterations=5)
    # The warp follows this blur as it would a mean, so edges may move by a voxel or two.
    filled_edges, mean_edges, true_edges = (
        np.linalg.norm(np.gradient(volume), axis=0)[core].mean() for volume in (filled, mean, truth)
    )
    assert mean_edges < 0.5 * true_edges
    assert filled_edges == pytest.approx(true_edges, rel=0.15)
    assert np.corrcoef(filled[core], truth[core])[0, 1] > 0.6
    np.testing.assert_array_equal(filled[~mask], truth[~mask])


def test_the_warp_recovers_a_shift():
    noise = np.random.default_rng(0).normal(size=(48, 48, 48))
    target = (0.7 + 4 * ndimage.gaussian_filter(noise, 3)).astype(np.float32)
    donor = torch.from_numpy(ndimage.shift(target, (2, -1.5, 0), mode="nearest"))
    ones = torch.ones_like(donor)
    displacement = fit_warp(torch.from_numpy(target), ones, torch.stack([donor, ones]), 4.0, 8)
    central = displacement[:, 12:36, 12:36, 12:36].flatten(1).median(dim=1).values
    assert central.tolist() == pytest.approx([2, -1.5, 0], abs=0.3)


def test_composed_warps_equal_the_product_of_their_affines():
    shape, first = (12, 14, 16), from_matvec(np.diag([-1.0, 1.1, 0.9]), (30, 2, -1))
    second = from_matvec(np.array([[0.8, 0.05, 0], [0, 0.7, 0.05], [0.05, 0, 0.8]]), (0.5, 1, 0.2))
    points, displacement, expected = (
        build_affine_grid(affine, shape, tiny.CPU)
        for affine in (first, second - np.eye(4), first @ second)
    )
    actual = compose_warp(points, displacement.movedim(-1, 0))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_sharpening_and_dilation_match_scipy():
    volume = torch.rand(7, 8, 9, generator=torch.Generator().manual_seed(0))
    expected = volume.numpy()
    for axis in range(3):
        expected = ndimage.convolve1d(expected, [-0.1, 1.2, -0.1], axis)
    np.testing.assert_allclose(sharpen_volume(volume, 0.1), expected, atol=1e-5)
    for corners, structure in ((False, None), (True, np.ones((3, 3, 3)))):
        expected = ndimage.binary_dilation(volume > 0.97, structure)
        np.testing.assert_array_equal(dilate_voxels(volume > 0.97, corners), expected)


def test_no_brain_voxel_becomes_background():
    model, brain = tiny.build_model(tiny.GUIDED), phantoms.make_brain()
    model.network.head.bias[0] = -20  # a network that draws nothing but background
    mask = phantoms.make_sphere((4, 24, 18), 8)
    fill = inpaint_volume(Volume(brain, np.eye(4)), mask, model, model.config.fills["anatomy"])
    for voxels in (fill.voxels, fill.mean):
        assert voxels[mask & (brain > 0)].all()
        assert (voxels[mask & (brain == 0)] == 0).mean() > 0.9


@pytest.mark.parametrize("gain", [0.7, 1.4])
@pytest.mark.parametrize("extent", ["none", "one side", "all"])
def test_only_a_rim_that_deviates_all_round_is_found(extent, gain):
    mask, lesion = (phantoms.make_sphere((20, 24, 18), radius) for radius in (5, 8))
    x = np.arange(phantoms.SHAPE[0])[:, None, None]
    rim = lesion & {"none": False, "one side": x > 21, "all": True}[extent]
    tissue = np.random.default_rng(0).normal(1, 0.03, mask.shape) * np.where(rim, gain, 1)
    rims = find_rims(torch.from_numpy(tissue * ~mask).float(), torch.from_numpy(mask))
    if extent == "all":
        assert rims.region.numpy()[(lesion & ~mask)[rims.box]].mean() > 0.98
    else:
        assert rims is None


@pytest.mark.parametrize("gain", [0.7, 1.4])
@pytest.mark.parametrize("uncertain", [False, True])
def test_a_corrected_rim_loses_its_gain_and_shows_csf_where_the_prediction_is_uncertain(
    uncertain, gain
):
    mask = torch.from_numpy(phantoms.make_sphere((20, 24, 18), 5))
    csf = torch.from_numpy(phantoms.make_sphere((26, 24, 18), 2))
    lesion = dilate_voxels(dilate_voxels(dilate_voxels(mask, True)), True)
    truth = torch.where(csf, 0.2, 1)
    rims = find_rims(truth * torch.where(lesion, gain, 1) * ~mask, mask)
    predicted, uncertainty = torch.ones_like(truth), 0.005 + csf * uncertain
    corrected = rims.correct_intensities(predicted[rims.box], uncertainty[rims.box])
    assert rims.region[(lesion & ~mask)[rims.box]].all()
    expected = (truth if uncertain else predicted)[rims.box] * rims.region
    np.testing.assert_allclose(corrected, expected, atol=0.002)


@pytest.mark.parametrize("radius", [1, 2, 3, 9])
def test_dilation_by_a_radius_matches_scipy(radius):
    mask = torch.rand(7, 18, 19, generator=torch.Generator().manual_seed(radius)) > 0.998
    expected = ndimage.distance_transform_edt(~mask.numpy()) <= radius
    np.testing.assert_array_equal(dilate_by_radius(mask, radius), expected)


def test_only_the_component_whose_border_is_partly_lesion_is_found():
    scan = load_template()
    lesion, healthy = (
        torch.from_numpy(phantoms.make_sphere((x, 110, 100), 22, scan.shape)) for x in (62, 134)
    )
    blended = scan.lerp(torch.tensor(0.6), 0.25 * dilate_voxels(lesion) * (scan > 0))
    mask = lesion | healthy
    actual = find_blended_components((blended * ~mask).numpy(), mask.numpy())
    np.testing.assert_array_equal(actual, lesion)


@pytest.mark.parametrize(("level", "max_sulcus_level"), [(0.8, 0.25), (0.3, 0.28)])
def test_a_donors_dark_sulcus_is_not_mistaken_for_background(level, max_sulcus_level):
    truth, _ = pose_template("t1", (0, 0, 0), (0, 0, 0))
    truth[:, 105] = 0
    centre = (60, 105, 95)
    mask = phantoms.make_sphere(centre, 16, truth.shape)
    scan = conform_volume(Volume(truth, np.eye(4)), mask, MODEL, tiny.CPU)
    window = Window(tuple(np.subtract(centre, 32)), (64,) * 3)
    unit = window.extract(torch.from_numpy(scan.scale.to_unit(truth)), "edge")
    mean = torch.where(window.extract(scan.unknown, "edge"), level, unit)
    conditioning = ConditioningBuilder.from_scan(scan, MODEL)
    filled = transplant_anatomy(conditioning, window, mean, torch.full(mean.shape, 0.3))
    assert filled[27:38, 30:35, 27:38].amin(dim=1).median() < max_sulcus_level
    assert filled[window.extract(scan.unknown, "edge")].min() > EMPTY_LEVEL
