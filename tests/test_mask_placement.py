"""A mask lands on its lesion, or the run is refused."""

import itertools
import struct

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from nibabel.processing import resample_from_to
from phantoms import SHAPE, make_affine, make_brain, make_image, make_sphere, save_image
from scipy import ndimage
from subjects import read_subject

from catch_mri.core.errors import InputError
from catch_mri.core.options import MaskOptions
from catch_mri.inputs.lesion import find_lesion, merge_lesions, read_lesion
from catch_mri.inputs.resampling import resample_mask
from catch_mri.inputs.subject import build_subject
from catch_mri.io.images import read_image

BRAIN, LESION = make_brain(), make_sphere()
SCAN = make_image(BRAIN)
OFF_CENTRE = from_matvec(np.eye(3), [3, -7, 11]) @ make_affine()
ORIENTATIONS = [
    np.column_stack([axes, flips])
    for axes in itertools.permutations(range(3))
    for flips in itertools.product([1, -1], repeat=3)
]


def read_hole(mask, scan=SCAN, **options):
    subject = read_subject(scan, mask, MaskOptions(**options))
    return subject.mask, " ".join(subject.warnings)


def make_nifti(voxels, sform, qform=None, code="scanner"):
    image = nib.Nifti1Image(voxels.astype(np.uint8) if voxels.dtype == bool else voxels, None)
    image.set_qform(qform, "unknown" if qform is None else "scanner")
    image.set_sform(sform, "unknown" if sform is None else code)
    return image


def make_motion(translation=(0, 0, 0), angle=0.0):
    return from_matvec(euler2mat(angle), translation)


def make_random_motion(rng):
    """A translation of 2 to 8 mm, by whole voxels or not, with or without a rotation."""
    translation = rng.permutation([rng.uniform(2, 8) * rng.choice([-1, 1]), 0, 0])
    translation = translation.round() if rng.random() < 0.5 else translation
    return make_motion(translation, rng.choice([0, 0.2]))


def make_random_pair(rng):
    """A scan, a mask of LESION, and whether both headers are intact.

    Left out are the files that hold no trace of their fault: a crop or a flip whose only
    transform is wrong or missing is indistinguishable from a correct mask of another lesion.
    """
    spacing = rng.choice([1, 1.5, 3], 3)
    pose = from_matvec(euler2mat(*rng.choice([0, 0.3], 3)), rng.integers(5, 40, 3))
    affine = pose @ make_affine(spacing)
    scan_fault = rng.choice(["none", "none", "one form", "sform moved", "no forms", "analyze"])
    scan = {
        "none": make_nifti(BRAIN, affine, affine),
        "one form": make_nifti(BRAIN, *[(affine, None), (None, affine)][rng.integers(2)]),
        "sform moved": make_nifti(BRAIN, make_random_motion(rng) @ affine, affine),
        "no forms": make_nifti(BRAIN, None),
        "analyze": nib.AnalyzeImage(BRAIN, None),
    }[scan_fault]

    mask = make_nifti(LESION, affine)
    if is_cropped := rng.random() < 0.5:
        mask = mask.slicer[rng.integers(1, 24) :, rng.integers(20) : rng.integers(33, 49)]
    orientation = ORIENTATIONS[rng.integers(48) if rng.random() < 0.5 else 0]
    mask = mask.as_reoriented(orientation)
    voxels, affine = np.asarray(mask.dataobj), mask.affine
    is_flipped = voxels.shape == SHAPE and not np.array_equal(orientation, ORIENTATIONS[0])
    if is_flipped and scan_fault in ("no forms", "analyze"):
        return make_random_pair(rng)
    moved = make_random_motion(rng) @ affine
    masks = {"none": make_nifti(voxels, affine, affine), "one form": make_nifti(voxels, affine)}
    if scan_fault != "sform moved":
        masks["sform moved"] = make_nifti(voxels, moved, affine)
        masks["qform moved"] = make_nifti(voxels, affine, moved)
        masks["template"] = make_nifti(voxels, moved, code="mni")
        if not is_cropped:
            masks["both moved"] = make_nifti(voxels, moved, moved)
    if not is_flipped:
        masks["no forms"] = make_nifti(voxels, None)
        masks["identity"] = make_nifti(voxels, np.eye(4))
        masks["diagonal"] = make_nifti(voxels, np.diag([*-spacing[:2], spacing[2], 1]))
    mask_fault = rng.choice(list(masks))
    return scan, masks[mask_fault], {scan_fault, mask_fault} <= {"none", "one form"}


@pytest.mark.parametrize("seed", range(4))
def test_any_header_orientation_and_crop_gives_the_lesion_or_a_refusal(seed):
    rng, accepted_count = np.random.default_rng(seed), 0
    for _ in range(100):
        scan, mask, is_intact = make_random_pair(rng)
        try:
            hole, warnings = read_hole(mask, scan)
        except InputError as error:
            assert not is_intact and "--mask-alignment" in str(error)
        else:
            assert np.array_equal(hole, LESION)
            assert not (is_intact and warnings)
            accepted_count += 1
    assert accepted_count > 15


def test_a_reoriented_or_cropped_mask_gives_no_warning():
    for orientation, start in zip(ORIENTATIONS, itertools.cycle([0, 0, 20])):
        hole, warnings = read_hole(make_image(LESION).slicer[start:].as_reoriented(orientation))
        assert np.array_equal(hole, LESION) and not warnings


@pytest.mark.parametrize("offset", [1e-5, 0.4])
def test_an_offset_below_half_a_voxel_is_the_same_grid(offset):
    hole, warnings = read_hole(make_nifti(LESION, make_motion([offset, 0, 0]) @ make_affine()))
    assert np.array_equal(hole, LESION) and not warnings


def test_a_displaced_origin_is_refused_with_its_offset_until_an_alignment_is_chosen():
    mask = make_nifti(LESION, make_motion([-15, 0, 0]) @ make_affine())
    with pytest.raises(InputError, match=r"15\.0 mm.*--mask-alignment index"):
        read_hole(mask)
    assert np.array_equal(read_hole(mask, mask_alignment="index")[0], LESION)
    assert np.array_equal(read_hole(mask, mask_alignment="world")[0], make_sphere((14, 27, 21)))


def test_a_displaced_field_of_view_is_refused_at_another_resolution_too():
    thick = make_image(LESION).slicer[:, :, ::3]
    assert read_hole(thick)[0][29, 27, 21]
    with pytest.raises(InputError, match=r"displaced by 8\.1 mm"):
        read_hole(make_nifti(np.asarray(thick.dataobj), make_motion([-8, 0, 0]) @ thick.affine))


def test_an_array_that_was_transposed_without_its_affine_is_refused():
    with pytest.raises(InputError, match="transposed"):
        read_hole(make_nifti(LESION.T, make_affine()))


def test_index_alignment_needs_equal_shapes():
    with pytest.raises(InputError, match=r"39x48x36.*40x48x36"):
        read_hole(make_image(LESION).slicer[1:], mask_alignment="index")


@pytest.mark.parametrize(
    "affine", [np.eye(4), np.diag([-1, -1, 1, 1]), np.diag([2, 2, 2, 1]), None]
)
def test_a_mask_without_a_position_is_matched_by_index_or_refused(affine):
    scan = make_image(BRAIN, 2)
    hole, warnings = read_hole(make_nifti(LESION, affine), scan)
    assert np.array_equal(hole, LESION) and "voxel index" in warnings
    with pytest.raises(InputError, match="no qform or sform"):
        read_hole(make_nifti(LESION[1:], affine), scan)


@pytest.mark.parametrize("scan", [nib.AnalyzeImage(BRAIN, None), make_nifti(BRAIN, None)])
def test_a_scan_without_a_position_is_matched_by_index(scan):
    hole, warnings = read_hole(make_nifti(LESION, OFF_CENTRE), scan)
    assert np.array_equal(hole, LESION) and "voxel index" in warnings


def test_a_flipped_copy_of_an_assumed_grid_is_ambiguous():
    scan = nib.AnalyzeImage(BRAIN, None)
    mask = nib.as_closest_canonical(make_nifti(LESION, scan.header.get_best_affine()))
    with pytest.raises(InputError, match="other axis directions"):
        read_hole(mask, scan)
    assert np.array_equal(read_hole(mask, scan, mask_alignment="world")[0], LESION)


def test_an_mgh_mask_whose_orientation_is_flagged_invalid_is_matched_by_index(tmp_path):
    content = bytearray(nib.MGHImage(LESION.astype(np.uint8), np.eye(4)).to_bytes())
    content[28:30] = struct.pack(">h", 0)  # goodRASFlag
    (path := tmp_path / "mask.mgh").write_bytes(content)
    assert np.array_equal(read_hole(path)[0], LESION)


def test_an_identity_affine_counts_where_the_scan_confirms_it():
    flipped = make_nifti(BRAIN, from_matvec(np.diag([-1, 1, 1]), [SHAPE[0] - 1, 0, 0]))
    assert np.array_equal(read_hole(make_nifti(LESION[::-1], np.eye(4)), flipped)[0], LESION)
    cropped = make_nifti(LESION[:35], np.eye(4))
    assert np.array_equal(read_hole(cropped, make_nifti(BRAIN, np.eye(4)))[0], LESION)


def test_a_mask_may_follow_either_form_of_the_scan():
    qform = make_motion([6, 0, 0]) @ make_affine()
    for affine in (make_affine(), qform):
        hole, warnings = read_hole(
            make_nifti(LESION, affine), make_nifti(BRAIN, make_affine(), qform)
        )
        assert np.array_equal(hole, LESION) and "qform and sform" in warnings


def test_a_thick_slice_mask_needs_a_choice_between_differing_forms():
    scan = make_nifti(BRAIN, make_motion([0, 25, 0], 0.21) @ make_affine(), make_affine())
    mask = make_image(LESION).slicer[:, :, :33:3]
    with pytest.raises(InputError, match=r"mm apart.*--mask-alignment qform"):
        read_hole(mask, scan)
    expected = resample_from_to(mask, SCAN, order=0).get_fdata() > 0
    assert np.array_equal(read_hole(mask, scan, mask_alignment="qform")[0], expected)


def test_a_mask_whose_sform_alone_has_moved_is_refused():
    mask = make_nifti(LESION, make_motion([-22, 0, 0]) @ make_affine(), make_affine())
    with pytest.raises(InputError, match=r"22\.0 mm apart"):
        read_hole(mask)


MNI_2MM = from_matvec(np.diag([-2, 2, 2]), [90, -126, -72])


@pytest.mark.parametrize(
    ("shape", "code"), [((90, 109, 91), "mni"), ((91, 109, 91), "aligned")], ids=["code", "shape"]
)
def test_a_template_mask_is_refused_on_a_native_scan(shape, code):
    mask = make_nifti(make_sphere((42, 63, 36), 2, shape), MNI_2MM, code=code)
    native = make_nifti(BRAIN, make_motion(angle=0.1) @ make_affine())
    with pytest.raises(InputError, match="template space"):
        read_hole(mask, native)
    assert read_hole(mask, native, mask_alignment="world")[0].any()
    assert read_hole(mask, make_nifti(BRAIN, native.affine, code="mni"))[0].any()


def test_a_native_mask_is_refused_on_a_normalised_scan_or_follows_its_qform():
    native = make_motion([2, 1, 0], 0.1) @ make_affine()
    mask = make_nifti(LESION[5:], native @ make_motion([5, 0, 0]))
    with pytest.raises(InputError, match="template space"):
        read_hole(mask, make_nifti(BRAIN, make_affine(), code="mni"))
    hole, _ = read_hole(mask, make_nifti(BRAIN, make_affine(), native, code="mni"))
    assert np.array_equal(hole, LESION)


def test_a_finer_mask_lands_on_the_same_voxels():
    hole, _ = read_hole(make_image(np.kron(LESION, np.ones((2, 2, 2), bool)), spacing=0.5))
    assert np.array_equal(hole, LESION)


def test_an_oblique_thick_slice_mask_lands_where_nibabel_puts_it():
    shape, tilt = (20, 20, 12), from_matvec(euler2mat(0.3, 0.1, -0.2), [1.3, 0, 0])
    mask = make_nifti(make_sphere((12, 10, 6), 2, shape), tilt @ make_affine((2, 2, 3), shape))
    hole, warnings = read_hole(mask)
    assert np.array_equal(hole, resample_from_to(mask, SCAN, order=0).get_fdata() > 0)
    assert "--mask-on" in warnings


@pytest.mark.parametrize("seed", range(5))
def test_resampling_to_thick_slices_loses_no_small_lesion(seed):
    rng = np.random.default_rng(seed)
    mask = make_sphere((20, 24, 18), 12) & (rng.random(SHAPE) < 0.004)
    shape = (24, 24, 12)
    target = from_matvec(euler2mat(*rng.normal(0, 0.3, 3))) @ make_affine((2, 2, 5), shape)
    resampled = resample_mask(mask, make_affine(), target, shape)
    components, count = ndimage.label(mask, np.ones((3, 3, 3)))
    to_target = np.linalg.inv(target) @ make_affine()
    indices = nib.affines.apply_affine(to_target, np.argwhere(mask)).round().astype(int)
    assert set(components[mask][resampled[tuple(indices.T)]]) == set(range(1, count + 1))
    assert resampled.sum() <= mask.sum()


def test_a_mask_outside_the_field_of_view_is_refused_and_a_partial_one_is_measured():
    with pytest.raises(InputError, match="entirely outside"):
        read_hole(make_nifti(LESION[1:], make_motion([500, 0, 0]) @ make_affine()))
    bar = np.zeros(SHAPE, bool)
    bar[20:30, 20, 20] = True
    assert "30% of the mask" in read_hole(make_image(bar), SCAN.slicer[:27])[1]


@pytest.mark.parametrize(
    "voxels",
    [
        BRAIN,
        BRAIN + np.random.default_rng(0).rayleigh(8, SHAPE),
        np.where(BRAIN > 0, (BRAIN - 80) / 20, 0),
        np.where(BRAIN > 0, BRAIN, np.nan),
        np.where(BRAIN > 0, BRAIN, -3024),
    ],
    ids=["zeros", "noise", "z-scored", "NaN", "padding"],
)
def test_a_mask_in_the_background_is_refused(voxels):
    scan, mask = make_image(voxels), make_image(make_sphere((3, 3, 3), 2))
    assert np.array_equal(read_hole(make_image(LESION), scan)[0], LESION)
    with pytest.raises(InputError, match="entirely in the background"):
        read_hole(mask, scan)
    assert read_hole(mask, scan, allow_atypical_scan=True)[0].any()
    assert find_lesion(mask, read_image(scan), MaskOptions())[0].any()


def test_a_mask_of_another_grid_that_mostly_misses_the_head_is_refused():
    shape = (21, 25, 19)
    mask = make_image(make_sphere((17, 20, 14), 3, shape), 2)
    with pytest.raises(InputError, match="% of the mask falls outside the head"):
        read_hole(mask)
    assert read_hole(mask, mask_alignment="world")[0].any()


@pytest.mark.parametrize(
    "lesion",
    [make_sphere((20, 24, 18), 10), make_sphere((39, 24, 18), 8), make_sphere((20, 24, 18), 1)],
    ids=["voided", "past the brain", "inside a cavity"],
)
def test_a_mask_over_zeros_is_accepted_within_the_head(lesion):
    scan = make_image(BRAIN * ~lesion * ~make_sphere((20, 24, 18), 8))
    hole, warnings = read_hole(make_image(lesion), scan)
    assert np.array_equal(hole, lesion) and not warnings


def test_a_lesion_follows_a_transform_to_another_scan():
    options, scan = MaskOptions(), read_image(SCAN)
    lesion = read_lesion(LESION, scan, options)
    moved = lesion.apply_transform(make_motion([-12, 2, 0]))
    union = build_subject(scan, merge_lesions([lesion, moved]), options).mask
    assert np.array_equal(union, LESION | make_sphere((17, 29, 21)))
    missed = build_subject(scan, lesion.apply_transform(make_motion([90, 0, 0])), options)
    assert not missed.mask.any() and "100% of the mask lies outside" in missed.warnings[0]


def test_the_command_names_the_offset_and_accepts_the_alignment(catch, tmp_path, tiny_weights):
    scan = save_image(tmp_path / "t1.nii", BRAIN)
    mask = save_image(tmp_path / "mask.nii", make_nifti(LESION, OFF_CENTRE))
    arguments = ("inpaint", scan, mask, "-o", tmp_path / "out.nii", "--weights", tiny_weights)
    refused = catch(*arguments)
    assert refused.code == 1 and "13.4 mm" in refused.err and not (tmp_path / "out.nii").exists()
    assert catch(*arguments, "--mask-alignment", "index").code == 0
    changed = nib.load(tmp_path / "out.nii").get_fdata() != BRAIN
    assert np.array_equal(changed, LESION)


def test_real_masks_are_used_as_drawn(real_data):
    pairs = [(mask.with_name("t1.nii.gz"), mask) for mask in real_data.glob("lesion/*/mask.nii.gz")]
    for pattern, scan_suffix in [("visits/*/*", ""), ("bench/official/*/*", "-t1n-voided")]:
        for mask in real_data.glob(f"{pattern}-mask.nii.gz"):
            pairs.append((mask.with_name(mask.name.replace("-mask", scan_suffix)), mask))
    assert pairs
    for scan, mask in pairs:
        hole, warnings = read_hole(mask, scan)
        assert np.array_equal(hole, np.asarray(nib.load(mask).dataobj) > 0) and not warnings


def test_a_real_template_mask_is_refused_on_a_native_head(real_data):
    mask = min(real_data.glob("stroke-masks/*.nii.gz"))
    with pytest.raises(InputError, match="template space"):
        read_hole(mask, real_data / "lesion/arc-m2051/t1.nii.gz")
    assert read_hole(mask, real_data / "lesion/msljub-07/t1.nii.gz")[0].any()
