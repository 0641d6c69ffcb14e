from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage, stats
from tumour_cases import GRID_SHAPE, make_brain_with_tumour, make_ellipsoid

from catch_mri.core.volume import Volume
from catch_mri.masks.bank import (
    Component,
    compute_tumour_mask,
    dilate_tumour,
    erode_unhealthy_mask,
    estimate_brain_mask,
    extract_components,
)
from catch_mri.masks.challenge import rotate_mask, select_rank_window
from catch_mri.masks.morphology import (
    PackedMask,
    crop_to_bounding_box,
    dilate_by_distance,
    fill_holes,
)
from catch_mri.masks.shapes import draw_blob, draw_ellipsoid, draw_shapes, transform_mask

masks = arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=7))


@given(masks)
def test_packing_round_trips(mask):
    assert np.array_equal(PackedMask.from_mask(mask).unpack(), mask)


@given(masks)
def test_holes_are_filled_as_scipy_fills_them(mask):
    assert np.array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))


@given(masks.filter(np.any), st.integers(1, 5))
def test_dilation_equals_the_full_distance_transform(mask, distance):
    mask = np.pad(mask, ((0, 7), (7, 0), (3, 3)))
    distances = ndimage.distance_transform_edt(~mask)
    assert np.array_equal(dilate_by_distance(mask, distance), distances < distance)
    assert np.array_equal(dilate_by_distance(mask, distance, inclusive=True), distances <= distance)


@given(masks, st.floats(0, 360), st.sampled_from([(0, 1), (1, 2)]))
def test_rotation_by_index_equals_scipys(mask, degrees, axes):
    expected = ndimage.rotate(mask.astype(np.uint8), degrees, axes, order=0)
    assert np.array_equal(rotate_mask(mask, degrees, axes), expected)


@given(masks.filter(np.any))
def test_a_90_degree_rotation_moves_every_voxel(mask):
    rotation = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
    assert np.array_equal(transform_mask(mask, rotation), crop_to_bounding_box(np.rot90(mask)))


def test_the_brain_is_the_largest_component_with_its_holes_filled():
    brain = make_ellipsoid((28, 30, 24), 15)
    scan = brain.astype(np.float32)
    scan[28, 30, 24], scan[0, 0, 0] = 0, 9
    assert np.array_equal(estimate_brain_mask(Volume(scan, np.eye(4)), "a"), brain)


def test_tumour_components_need_800_voxels_and_are_26_connected():
    labels = np.zeros(GRID_SHAPE)
    labels[:10, :10, :8] = 1  # 800 voxels
    labels[20:30, :10, :8] = 2
    labels[20, 0, 0] = 0  # 799
    labels[:10, 20:30, :5] = 3
    labels[10:20, 30:40, 5:10] = 4  # 500 and 500, sharing a corner
    components = extract_components("a", compute_tumour_mask(labels), np.ones(GRID_SHAPE, bool))
    assert [(component.volume, component.shape.shape) for component in components] == [
        (800, (10, 10, 8)),
        (1000, (20, 20, 10)),
    ]
    assert components[0].brain_fraction == pytest.approx(800 / np.prod(GRID_SHAPE))


def test_a_convex_tumour_is_recovered_from_its_unhealthy_mask():
    tumour = np.zeros(GRID_SHAPE, bool)
    tumour[20:32, 20:30, 20:29] = True
    assert np.array_equal(erode_unhealthy_mask(dilate_tumour(tumour)), tumour)


def test_the_papers_rank_window():
    bank = [Component(None, str(i), 1, i) for i in range(1317)]
    window = select_rank_window(bank, 1156.5)
    assert (window[0].case_id, window[-1].case_id) == ("94", "224")


@pytest.mark.parametrize("fraction", [0, 1])
def test_the_rank_window_of_one_tumour_is_that_tumour(fraction):
    bank = [Component(None, "a", 1, 0.5)]
    assert select_rank_window(bank, fraction) == bank


@pytest.mark.parametrize("draw", [draw_ellipsoid, draw_blob])
def test_synthetic_shapes_have_about_the_target_volume(draw):
    volumes = [draw(5000, np.random.default_rng(seed)).sum() for seed in range(10)]
    assert np.median(volumes) == pytest.approx(5000, rel=0.03)


def draw_shape(bank, rng):
    """The first acceptable shape. A family that yields none is redrawn."""
    while True:
        for shape in draw_shapes(bank, rng):
            return shape


def test_families_follow_their_probabilities():
    scan, labels = make_brain_with_tumour(0)
    bank = extract_components(
        "a", compute_tumour_mask(labels), estimate_brain_mask(Volume(scan, np.eye(4)), "a")
    )
    rng = np.random.default_rng(0)
    shapes = [draw_shape(bank, rng) for _ in range(400)]
    counts = Counter(shape.family for shape in shapes)
    observed = [counts["tumour"], counts["blob"], counts["ellipsoid"]]
    assert stats.chisquare(observed, [320, 60, 20]).pvalue > 0.01
    assert all(abs(shape.mask.sum() / bank[0].volume - 1) <= 0.2 for shape in shapes)


def test_an_empty_bank_gives_blobs_and_ellipsoids():
    rng = np.random.default_rng(0)
    shapes = [draw_shape([], rng) for _ in range(12)]
    assert {shape.family for shape in shapes} == {"blob", "ellipsoid"}
    assert all(800 <= shape.mask.sum() <= 225_070 for shape in shapes)
