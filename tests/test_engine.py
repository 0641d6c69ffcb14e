import nibabel as nib
import numpy as np
import phantoms
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from catch_mri.core.config import Encoding, Geometry, override_settings
from catch_mri.core.errors import InputError
from catch_mri.core.volume import Volume
from catch_mri.imaging.conform import conform_volume
from catch_mri.imaging.filters import resize_volume
from catch_mri.imaging.geometry import Grid, Window, plan_windows, to_ras
from catch_mri.imaging.intensity import measure_scale
from catch_mri.imaging.symmetry import fit_mirror
from catch_mri.inference.engine import inpaint_volume, sample_ensemble
from catch_mri.models.networks import build_network
from catch_mri.models.weights import Model

SCAN, MASK = Volume(phantoms.make_brain(), phantoms.make_affine()), phantoms.make_sphere()
orientations = st.tuples(st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([1, -1])] * 3))


@pytest.fixture(scope="module", params=["PAPER", "GUIDED", "PYRAMID"])
def model(request):
    return tiny.build_model(getattr(tiny, request.param))


def run_inpainting(model, scan=SCAN, hole=MASK, case="", **sampling):
    return inpaint_volume(
        scan, hole, model, override_settings(model.config.fills["anatomy"], **sampling), case
    )


def reorient_volume(voxels, affine, orientation):
    image = nib.Nifti1Image(voxels.astype(np.float32), affine).as_reoriented(
        np.transpose(orientation)
    )
    return Volume(np.asarray(image.dataobj), image.affine)


@pytest.mark.parametrize("spacing", [1, (0.5, 1, 3)])
@pytest.mark.parametrize("lesion", [0, 1e9, np.nan])
def test_only_the_hole_changes_and_nothing_in_it_counts(model, spacing, lesion):
    affine = phantoms.make_affine(spacing)
    lesioned = np.where(MASK, np.float32(lesion), SCAN.voxels)
    filled = run_inpainting(model, Volume(lesioned, affine)).voxels
    assert filled[~MASK].tobytes() == SCAN.voxels[~MASK].tobytes()
    assert (filled[MASK] != SCAN.voxels[MASK]).all()
    np.testing.assert_array_equal(filled, run_inpainting(model, Volume(SCAN.voxels, affine)).voxels)


def test_storage_order_does_not_change_the_fill(model):
    orientation, affine = ([2, 0, 1], [-1, 1, -1]), phantoms.make_affine((1, 2, 0.7))
    scan, hole = (reorient_volume(array, affine, orientation) for array in (SCAN.voxels, MASK))
    filled = run_inpainting(model, scan, hole.voxels > 0).voxels
    expected = run_inpainting(model, Volume(SCAN.voxels, affine)).voxels
    np.testing.assert_allclose(to_ras(filled, scan.affine), expected, atol=1e-3)


def test_samples_are_nested_and_tied_to_their_case(model):
    sampling = override_settings(model.config.fills["anatomy"], sample_count=3)
    samples = sample_ensemble(SCAN, MASK, model, sampling, "a")
    one, median = (
        run_inpainting(model, case="a", sample_count=1).voxels,
        samples.aggregate_samples("median").voxels,
    )
    np.testing.assert_array_equal(samples.aggregate_samples("mean", 1).voxels, one)
    np.testing.assert_array_equal(
        run_inpainting(model, case="a", sample_count=3, aggregate="median").voxels, median
    )
    for other in (
        run_inpainting(model, case="b", sample_count=1),
        run_inpainting(model, case="a", sample_count=1, seed=1),
    ):
        assert not np.array_equal(other.voxels, one)


def test_uncertainty_is_positive_in_the_hole_alone(model):
    uncertainty = run_inpainting(model).uncertainty
    assert (uncertainty[MASK] > 0).mean() > 0.5
    assert not uncertainty[~MASK].any()


def test_a_blank_scan_is_refused(model):
    with pytest.raises(InputError, match="No tissue"):
        run_inpainting(model, Volume(SCAN.voxels * MASK, SCAN.affine))


def test_a_mask_wider_than_any_head_is_refused():
    with pytest.raises(InputError, match="larger than any head"):
        Window.from_box((slice(0, 400),) * 3, (600,) * 3, Geometry(window="hole"), stride=16)


def test_the_paper_pads_centrally_with_zeros_and_scales_by_the_visible_maximum():
    window = Window.from_box((slice(3, 9),) * 3, (240, 240, 155), Geometry(), stride=128)
    assert window == Window((-8, -8, -50), (256, 256, 256))
    assert Window((-1, 0, 0), (4, 1, 1)).extract(torch.ones(2, 1, 1), "zeros").sum() == 2
    scale = measure_scale(np.where(MASK, 1e6, SCAN.voxels), MASK, Encoding())
    assert (scale.low, scale.high) == (0, SCAN.voxels[~MASK].max())


@given(orientations, st.tuples(*[st.sampled_from([0.5, 0.9, 1, 1.33, 4])] * 3), st.integers(0, 9))
def test_conforming_and_restoring_gives_a_ramp_back(orientation, spacing, margin):
    shape, box = (20, 22, 18), (slice(6, 12), slice(7, 15), slice(8, 10))
    ramp = np.einsum("a...,a", np.indices(shape), [1, 2, -3.0])
    scan = reorient_volume(ramp, phantoms.make_affine(spacing, shape), orientation)
    grid = Grid.from_volume(scan, 1.0)
    geometry = Geometry(window="hole", size=2, margin=margin)
    window = Window.from_box(grid.locate_box(box), grid.shape, geometry, stride=4)
    seen = window.extract(grid.resample(to_ras(scan.voxels, scan.affine)), "edge")
    np.testing.assert_allclose(grid.restore(seen, window, box), ramp[box], atol=0.2)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (10, -14, 27)])
def test_the_mirror_finds_a_tilted_midplane_past_a_large_hole(degrees):
    shape = (128, 144, 128)
    upright = np.pad(
        phantoms.make_brain((96, 128, 80), noise=0) / 100, [(16, 16), (8, 8), (24, 24)]
    )
    upright[52:76, 30:50, 25:40] = upright[30:98, 95:105, 80:88] = 0.3  # or it is a mere ellipsoid
    turn, centre = (
        Rotation.from_rotvec(degrees, degrees=True).as_matrix(),
        (np.array(shape) - 1) / 2,
    )
    pose = nib.affines.from_matvec(turn, centre - turn @ centre + [3, 0, 0])
    scan = ndimage.affine_transform(upright, pose, order=1)
    hole = phantoms.make_sphere((85, 70, 64), 20, shape)
    mirror = fit_mirror(torch.from_numpy(scan * ~hole), torch.from_numpy(hole))
    truth = np.linalg.inv(pose) @ nib.affines.from_matvec(np.diag([-1, 1, 1]), [127, 0, 0]) @ pose
    found, expected = (
        nib.affines.apply_affine(m, np.argwhere(hole)) for m in (mirror.reflection, truth)
    )
    assert np.linalg.norm(found - expected, axis=1).mean() < 1.5  # the fit sees 4-voxel cells


GROUPS = Geometry(window="groups", size=8, margin=2)
small_components = st.lists(st.tuples(*[st.integers(0, 39)] * 3), min_size=1, max_size=12)


@given(small_components, st.sampled_from([(40, 40, 40), (20, 40, 57)]))
def test_windows_cover_each_voxel_once_and_never_cost_more_than_one(points, shape):
    hole, grid = np.zeros((40, 40, 40), bool), Grid((40, 40, 40), shape)
    hole[tuple(np.transpose(points))] = True
    parts, covered = plan_windows(hole, grid, GROUPS, stride=4), np.zeros(hole.shape)
    for box, window in parts:
        covered[box] += 1
        for side, size in zip(
            window.to_relative_box(grid.locate_box(box)), window.shape, strict=True
        ):
            assert 2 <= side.start < side.stop <= size - 2
    assert covered.max() == covered[hole].min() == 1
    [(_, single)] = plan_windows(hole, grid, override_settings(GROUPS, window="hole"), stride=4)
    assert sum(np.prod(window.shape) for _, window in parts) <= np.prod(single.shape)


def test_distant_holes_get_a_window_each_and_near_ones_share():
    hole = np.zeros((40, 40, 40), bool)
    hole[2, 2, 2] = hole[4, 2, 2] = hole[30, 35, 20] = True
    boxes = [box for box, _ in plan_windows(hole, Grid(hole.shape, hole.shape), GROUPS, stride=4)]
    assert sorted(boxes, key=lambda box: box[0].start) == [
        np.s_[2:5, 2:3, 2:3],
        np.s_[30:31, 35:36, 20:21],
    ]


def test_a_distant_hole_leaves_a_fill_as_it_was():
    model = tiny.build_model(
        tiny.PAPER | {"geometry": {"window": "groups", "size": 16, "margin": 2}}
    )
    far = phantoms.make_sphere((11, 10, 12), 2)
    both, near_alone, far_alone = (
        run_inpainting(model, hole=hole) for hole in (MASK | far, MASK, far)
    )
    for hole, alone in ((MASK, near_alone), (far, far_alone)):
        np.testing.assert_array_equal(both.voxels[hole], alone.voxels[hole])
        np.testing.assert_array_equal(both.uncertainty[hole], alone.uncertainty[hole])


@given(orientations, st.sampled_from([(40, 48, 36), (20, 48, 50)]))
def test_resampling_a_mostly_empty_volume_equals_resizing_all_of_it(orientation, shape):
    scan = reorient_volume(SCAN.voxels * MASK, SCAN.affine, orientation)
    resampled = Grid(phantoms.SHAPE, shape).resample(to_ras(scan.voxels, scan.affine))
    whole = resize_volume(torch.from_numpy(SCAN.voxels * MASK), shape)
    np.testing.assert_allclose(resampled, whole, atol=1e-4)


def test_hiding_a_rim_changes_nothing_outside_the_hole(model):
    scan = Volume(np.where(phantoms.make_sphere((20, 24, 18), 16), np.float32(100), 0), SCAN.affine)
    scan.voxels[phantoms.make_sphere(radius=6)] *= 0.5
    plain, hidden = (
        run_inpainting(model, scan, hide_rims=choice).voxels for choice in (False, True)
    )
    assert hidden[~MASK].tobytes() == scan.voxels[~MASK].tobytes()
    assert (hidden[MASK] != plain[MASK]).any()


def test_a_small_component_too_small_for_the_models_grid_takes_its_surroundings():
    model = tiny.build_model(tiny.GUIDED)
    scan = Volume(np.float32(100) * phantoms.make_sphere(radius=16), np.diag([0.5, 0.5, 0.5, 1]))
    component = phantoms.make_sphere(radius=0.5)
    assert run_inpainting(model, scan, component, hide_rims=True).voxels[
        component
    ] == pytest.approx([100], rel=0.01)


@pytest.mark.parametrize("shift", [0, 3])
def test_the_flips_prediction_lands_on_the_same_voxels(shift):
    """An untrained guided network gives the smooth fill, which follows a ramp through a gap."""
    config = tiny.build_config(tiny.GUIDED).model
    model = Model(build_network(config.network), config)
    scan = Volume(SCAN.voxels.copy(), SCAN.affine)
    scan.voxels[10:30, 10:38, 10:26] = 30 + 2 * np.indices((20, 28, 16)).sum(axis=0)
    hole = phantoms.make_sphere((20, 24, 18), 1)
    filled = run_inpainting(model, scan, hole, steps=1, sample_count=1, flip_shift=shift).voxels
    assert filled[hole].mean() == pytest.approx(scan.voxels[hole].mean(), abs=1.5)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.5, -0.6, 2)])
def test_conforming_in_slabs_equals_conforming_at_once(spacing, monkeypatch):
    scan = Volume(np.asfortranarray(phantoms.make_brain()), np.diag([*spacing, 1]))
    arguments = scan, phantoms.make_sphere(), tiny.build_config(tiny.GUIDED).model, tiny.CPU
    expected = conform_volume(*arguments)
    monkeypatch.setattr("catch_mri.imaging.conform.SLAB_VOXELS", 10_000)
    actual = conform_volume(*arguments)
    np.testing.assert_allclose(actual.voided, expected.voided, atol=1e-5)
    np.testing.assert_array_equal(actual.unknown, expected.unknown)
