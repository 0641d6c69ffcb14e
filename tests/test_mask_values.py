"""Which voxels a mask selects: binary, soft, labelled, sparse, several at once, and dilated."""

import nibabel as nib
import numpy as np
import pytest
from phantoms import SHAPE, make_affine, make_brain, make_image, make_sphere, save_image
from scipy import ndimage
from scipy.spatial import KDTree
from subjects import read_subject

from catch_mri.core.errors import ConfigError, InputError
from catch_mri.core.options import MaskOptions
from catch_mri.inputs.lesion import describe_mask_rule

BRAIN, LESION, OTHER_LESION = make_brain(), make_sphere(), make_sphere((12, 20, 20), 2)
LARGE_LESION = make_sphere((22, 25, 18), 9)
LABELS = (LESION + 1 * make_sphere(radius=2) + 4 * OTHER_LESION).astype(np.int16)


def read_hole(mask, spacing=1.0, scan=BRAIN, **options):
    mask = make_image(mask, spacing) if isinstance(mask, np.ndarray) else mask
    subject = read_subject(make_image(scan, spacing), mask, MaskOptions(**options))
    return subject.mask, " ".join(subject.warnings)


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


@pytest.mark.parametrize("value", [0.9, 1, 255])
@pytest.mark.parametrize("residue", [0, 1e-15, -1e-15, np.nan])
def test_any_constant_is_lesion_and_rounding_residue_is_not(value, residue):
    for threshold in (None, 0):
        hole, warnings = read_hole(
            np.where(LESION, value, residue).astype("f4"), threshold=threshold
        )
        assert np.array_equal(hole, LESION) and not warnings


def test_a_probability_map_takes_a_threshold():
    probabilities = ndimage.gaussian_filter(LESION.astype(np.float32), 1)
    hole, warnings = read_hole(probabilities)
    assert np.array_equal(hole, probabilities > 0.5) and "above 0.5" in warnings
    assert np.array_equal(read_hole(probabilities, threshold=0.1)[0], probabilities > 0.1)
    with pytest.raises(InputError, match="--threshold"):  # never mistaken for an empty mask
        read_hole(probabilities / 3)


@pytest.mark.parametrize("sigma", [0.6, 3, (0, 0, 1)])
@pytest.mark.parametrize(
    ("scale", "dtype"), [(100, "u1"), (255, "u1"), (1000, "i2"), (100, "f4"), (5, "f4"), (12, "u1")]
)
def test_a_soft_mask_on_any_scale_is_cut_at_half_its_maximum(scale, dtype, sigma):
    values = scale * ndimage.gaussian_filter(LARGE_LESION.astype(float), sigma)
    values = (values if dtype == "f4" else values.round()).astype(dtype)
    hole, warnings = read_hole(values)
    assert np.array_equal(hole, values > values.max() / 2) and "soft mask" in warnings


def test_the_rule_states_the_threshold_as_applied():
    values = ndimage.gaussian_filter(200.0 * LARGE_LESION, 1).round()
    options = MaskOptions(dilate_mm=1)
    lesion = read_subject(make_image(BRAIN), values, options).lesion
    assert describe_mask_rule(options, lesion) == "mask > 100, dilated by 1 mm"


def test_a_soft_mask_with_spline_ringing_is_cut_at_half_its_maximum():
    values = ndimage.shift(255.0 * LARGE_LESION, 0.3).astype(np.float32)
    assert np.array_equal(read_hole(values)[0], values > values.max() / 2)


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        LABELS * 60,
        LABELS.astype(np.float32),
        ndimage.label(make_sphere((20, 24, 18), 13) & (BRAIN > 101.5))[0].astype(np.int16),
        (LARGE_LESION * (np.indices(SHAPE) // 5).sum(axis=0) ** 2).astype(np.int16),
    ],
    ids=["tumour", "spread over 0-255", "float", "one label a lesion", "parcels"],
)
def test_every_label_of_a_label_map_is_lesion(labels):
    hole, warnings = read_hole(labels, keep_slice_gaps=True)
    assert np.array_equal(hole, labels > 0) and not warnings


def test_an_interpolated_label_map_keeps_its_lowest_label():
    values = ndimage.shift(LARGE_LESION + 3.0 * make_sphere((22, 25, 18), 4), 0.3, order=1)
    assert np.array_equal(read_hole(values.astype(np.float32))[0], values > 0.5)


def test_labels_survive_scaled_storage(tmp_path):
    image = nib.Nifti1Image(LABELS * 1.0, make_affine(), dtype=np.uint8)
    path = save_image(tmp_path / "labels.nii", image)
    assert nib.load(path).dataobj.slope != 1
    assert np.array_equal(read_hole(path)[0], LABELS > 0)
    assert np.array_equal(read_hole(path, label=2)[0], LABELS == 2)


def test_values_that_are_neither_labels_nor_soft_are_refused():
    values = LESION * np.random.default_rng(0).integers(1, 200, SHAPE, np.uint8)
    with pytest.raises(InputError, match="--threshold 0"):
        read_hole(values)
    assert np.array_equal(read_hole(values, threshold=0)[0], LESION)


def test_labels_can_be_selected():
    assert np.array_equal(read_hole(LABELS, label=[2, 4])[0], (LABELS == 2) | (LABELS == 4))
    with pytest.raises(InputError, match="label 3"):
        read_hole(LABELS, label=3)


def test_a_missing_label_is_an_error_if_another_may_have_been_meant():
    with pytest.raises(InputError, match="no label 3; it has 1, 2, 4"):
        read_hole(LABELS, label=[1, 3])
    hole, warnings = read_hole(LABELS, label=[1, 3], allow_missing_labels=True)
    assert np.array_equal(hole, LABELS == 1) and "no label 3" in warnings
    hole, warnings = read_hole(LESION, label=[1, 4])
    assert np.array_equal(hole, LESION) and "no label 4" in warnings


@pytest.mark.parametrize("parcel_size", [8, 24])
def test_a_label_map_of_the_brain_is_refused_with_the_remedy(parcel_size):
    parcels = np.ravel_multi_index(np.indices(SHAPE) // parcel_size, (6, 6, 6)) + 1
    labels = ((BRAIN > 0) * parcels).astype(np.int16)
    with pytest.raises(InputError, match="--label"):
        read_hole(labels, spacing=4)
    label = labels[LESION].max()
    assert np.array_equal(read_hole(labels, spacing=4, label=label)[0], labels == label)


@pytest.mark.parametrize(
    ("scan", "mask", "spacing"),
    [
        (LESION, BRAIN, 1),
        (LESION, BRAIN / 150, 1),
        (BRAIN, BRAIN, 1),
        (BRAIN, ~LESION, 1),
        (BRAIN, np.ones(SHAPE, bool), 1),
        (BRAIN + 30, BRAIN > 0, 5),  # a brain mask on a whole head
        (BRAIN, BRAIN + 300 * LESION, 4),  # a scan, of which only fat exceeds half the maximum
        (BRAIN, (BRAIN + 300 * LESION) / 400, 4),
    ],
)
def test_a_brain_mask_or_a_scan_as_the_mask_is_refused_with_a_hint(scan, mask, spacing):
    with pytest.raises(InputError, match="swapped"):
        read_hole(mask, spacing, scan)


def test_an_empty_mask_gives_a_warning():
    hole, warnings = read_hole(np.zeros(SHAPE, bool), label=2)
    assert not hole.any() and "is empty" in warnings


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("step", "spacing"), [(2, 1), (3, 1), (2, 4), (3, 4)])
def test_a_mask_drawn_on_every_nth_slice_is_interpolated(axis, step, spacing):
    index = np.indices(SHAPE)[axis]
    sparse = LARGE_LESION & (index % step == 0)
    expected = LARGE_LESION & (index >= index[sparse].min()) & (index <= index[sparse].max())
    hole, warnings = read_hole(sparse, spacing)
    assert compute_dice(hole, expected) > 0.96 and "every nth slice" in warnings
    assert np.array_equal(hole[index % step == 0], sparse[index % step == 0])
    assert hole[expected & ndimage.binary_erosion(LARGE_LESION)].mean() > 0.995
    assert np.array_equal(read_hole(sparse, spacing, keep_slice_gaps=True)[0], sparse)


def test_a_sparse_lesion_is_interpolated_beside_a_complete_one():
    sparse = LESION & (np.indices(SHAPE)[2] % 2 == 0)
    hole, _ = read_hole(sparse | OTHER_LESION)
    assert hole[29, 27, 18:25].all() and np.array_equal(hole[:20], OTHER_LESION[:20])


def test_separate_small_lesions_on_thick_slices_stay_separate():
    lesions = np.zeros(SHAPE, bool)
    lesions[18:22, 20:24, [14, 16, 18]] = True
    hole, warnings = read_hole(lesions, (1, 1, 4))
    assert np.array_equal(hole, lesions) and not warnings


def test_several_masks_and_the_frames_of_one_mean_their_union():
    reoriented = make_image(255 * OTHER_LESION.astype(np.uint8)).slicer[::-1, 5:]
    frames = np.stack([LESION, np.zeros(SHAPE, bool), OTHER_LESION], axis=-1)
    for masks in ([make_image(LESION), reoriented], [LESION, OTHER_LESION], make_image(frames)):
        hole, warnings = read_hole(masks)
        assert np.array_equal(hole, LESION | OTHER_LESION) and not warnings


def test_each_mask_of_a_union_is_checked():
    with pytest.raises(InputError, match="mask 2 lies entirely in the background"):
        read_hole([LESION, make_sphere((3, 3, 3), 2)])
    with pytest.raises(ConfigError, match="at least one scan and one mask"):
        read_hole([])


@pytest.mark.parametrize(("background", "is_warned"), [(0, True), (-56, False)])
def test_a_negative_label_is_reported_unless_it_is_the_background(background, is_warned):
    labels = np.select([LESION, OTHER_LESION], [1, -56], background).astype(np.int8)
    hole, warnings = read_hole(labels)
    assert np.array_equal(hole, LESION) and ("negative labels" in warnings) == is_warned


def test_an_array_may_have_a_single_frame():
    assert np.array_equal(read_hole([LESION[..., None]])[0], LESION)


def test_an_array_must_have_the_shape_of_the_scan():
    with pytest.raises(InputError, match=r"40x48x36.*36x48x40"):
        read_hole([LESION.T])


@pytest.mark.parametrize("iterations", [1, 3])
def test_dilation_by_voxels_repeats_a_cube_up_to_the_edge(iterations):
    mask = make_sphere((1, 24, 18), 2)
    expected = ndimage.binary_dilation(mask, np.ones((3, 3, 3)), iterations=iterations)
    assert np.array_equal(read_hole(mask, dilate=iterations)[0], expected)


@pytest.mark.parametrize("radius_mm", [1, 2, 3, 4.5])
def test_dilation_in_mm_is_isotropic_on_thick_slices(radius_mm):
    spacing = np.array([0.5, 1, 3])
    points = np.argwhere(np.ones(SHAPE)) * spacing
    distances, _ = KDTree(points[LESION.ravel()]).query(points, distance_upper_bound=5)
    expected = distances.reshape(SHAPE) <= radius_mm
    assert np.array_equal(read_hole(LESION, spacing, dilate_mm=radius_mm)[0], expected)


def test_the_given_and_the_used_volume_are_both_known():
    cube = np.zeros(SHAPE, bool)
    cube[20:25, 20:25, 15:20] = True
    subject = read_subject(make_image(BRAIN, 2), cube, MaskOptions(dilate=1))
    assert subject.given_volume_ml == pytest.approx(1.0)
    assert subject.volume_ml == pytest.approx(1.4**3)
