import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from heads import make_head, make_pose
from nibabel.affines import apply_affine, from_matvec

from catch_mri.core.errors import InputError
from catch_mri.inputs import alignment
from catch_mri.inputs.alignment import Aligner
from catch_mri.inputs.transform_files import IDENTITY, format_itk_transform, read_transform
from catch_mri.io.images import read_image

POSE = make_pose((9, -8, 9), (15, -14, 14))  # 15 degrees and 25 mm
POINTS = np.random.default_rng(0).uniform(-12, 12, (100, 3))
LPS = np.diag([-1.0, -1, 1, 1])


def measure_error(transform, expected, points=POINTS):
    offsets = apply_affine(transform, points) - apply_affine(expected, points)
    return np.linalg.norm(offsets, axis=1).mean()


@pytest.fixture(scope="module")
def aligner():
    return Aligner(read_image(make_head()))


@pytest.fixture(scope="module")
def moving():
    return read_image(make_head("t2", POSE, spacing=(0.9, 0.9, 2)))


def test_another_contrast_on_another_grid_is_registered_deterministically(aligner, moving):
    transform = aligner.register_scan(moving)
    assert measure_error(transform, POSE) < 0.2
    assert np.array_equal(transform, aligner.register_scan(moving))


def test_axis_order_padding_and_nan_do_not_affect_registration(aligner):
    image = make_head("flair", POSE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    voxels = image.get_fdata()
    voxels[:2], voxels[-2:] = -3024, np.nan
    transform = aligner.register_scan(read_image(nib.Nifti1Image(voxels, image.affine)))
    assert measure_error(transform, POSE) < 0.2


def test_aligned_scans_on_one_grid_get_the_exact_identity(aligner):
    assert np.array_equal(aligner.register_scan(read_image(make_head("t2"))), np.eye(4))


@pytest.mark.parametrize(
    ("voxels", "message"),
    [
        (lambda: make_head(seed=1).get_fdata(), "Are they of one person"),
        (lambda: make_head().get_fdata()[::-1], "left and right swapped"),
        (lambda: make_head().get_fdata()[:, :, 20:24], "failed"),
        (lambda: np.sign(make_head().get_fdata()), "blank or binary"),
    ],
    ids=["other person", "mirrored", "thin slab", "mask"],
)
def test_a_failed_registration_is_refused(aligner, voxels, message):
    with pytest.raises(InputError, match=message):
        aligner.register_scan(read_image(nib.Nifti1Image(voxels(), make_head().affine)))


def test_a_nearly_symmetric_brain_is_refused_when_mirrored(real_data):
    scan = nib.load(next(real_data.glob("train/healthy/ds002748-04/*-t1n.nii.gz")))
    mirrored = nib.Nifti1Image(scan.get_fdata(), np.diag([-1, 1, 1, 1]) @ scan.affine)
    with pytest.raises(InputError, match="left and right swapped"):
        Aligner(read_image(scan)).register_scan(read_image(mirrored))


def test_a_mirrored_scan_is_found_however_well_it_agrees(aligner, monkeypatch):
    monkeypatch.setattr(alignment, "MIN_AGREEMENT", 0)
    mirrored = read_image(nib.Nifti1Image(make_head().get_fdata()[::-1], make_head().affine))
    with pytest.raises(InputError, match="left and right swapped"):
        aligner.register_scan(mirrored)
    _, (warning,) = aligner.read_transform(IDENTITY, mirrored)
    assert "left and right swapped" in warning


def test_itk_reads_a_saved_transform_in_lps(tmp_path):
    (path := tmp_path / "saved.tfm").write_text(format_itk_transform(POSE))
    x, y, z = sitk.ReadTransform(path).TransformPoint((-1.0, -2.0, 3.0))
    assert np.allclose((-x, -y, z), apply_affine(POSE, (1, 2, 3)))


def write_itk(path, fixed, moving):
    """With a centre of rotation, as ANTs writes it."""
    lps, centre = LPS @ POSE @ LPS, np.array([5.0, -7, 9])
    translation = apply_affine(lps, centre) - centre
    sitk.WriteTransform(sitk.AffineTransform(lps[:3, :3].ravel(), translation, centre), path)


def write_fsl(path, fixed, moving):
    """FLIRT maps moving to fixed, in voxel indices times spacing, with x flipped for RAS."""

    def get_world_to_fsl(image):
        flip = from_matvec(np.diag([-1, 1, 1]), [image.shape[0] - 1, 0, 0])
        spacing = np.diag([*nib.affines.voxel_sizes(image.affine), 1])
        return spacing @ flip @ np.linalg.inv(image.affine)

    np.savetxt(path, get_world_to_fsl(fixed) @ np.linalg.inv(get_world_to_fsl(moving) @ POSE))


def write_lta(path, fixed, moving):
    """Type 0 maps the voxels of src (moving) to those of dst (fixed)."""
    matrix = np.linalg.inv(POSE @ fixed.affine) @ moving.affine
    lines = ["# transform file", "type      = 0 # LINEAR_VOX_TO_VOX", "nxforms   = 1"]
    lines += ["mean      = 0 0 0", "sigma     = 1.0", "1 4 4"]
    lines += [" ".join(map(str, row)) for row in matrix]
    for role, image in (("src", moving), ("dst", fixed)):
        spacing = nib.affines.voxel_sizes(image.affine)
        centre = apply_affine(image.affine, np.array(image.shape) / 2)
        fields = {"volume": image.shape, "voxelsize": spacing, "xras  ": (1, 0, 0)}
        fields |= {"yras  ": (0, 1, 0), "zras  ": (0, 0, 1), "cras  ": centre}
        lines += [f"{role} volume info", "valid = 1  # volume info valid", f"filename = {role}.mgz"]
        lines += [f"{key} = {' '.join(map(str, values))}" for key, values in fields.items()]
    path.write_text("\n".join([*lines, "subject unknown", "fscale 0.1", ""]))


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.tfm", write_itk), ("ants.mat", write_itk), ("flirt.mat", write_fsl), ("a.lta", write_lta)],
)
def test_each_tools_convention_gives_the_same_transform(aligner, moving, tmp_path, name, write):
    if write is not write_itk:
        pytest.importorskip("nitransforms", reason="install the extra `transforms`")
    write(tmp_path / name, aligner.reference, moving)
    transform, warnings = aligner.read_transform(tmp_path / name, moving)
    assert measure_error(transform, POSE) < 1e-3 and not warnings


def test_an_inverted_transform_is_refused(aligner, moving, tmp_path):
    (path := tmp_path / "inverse.tfm").write_text(format_itk_transform(np.linalg.inv(POSE)))
    with pytest.raises(InputError, match="Is it inverted"):
        aligner.read_transform(path, moving)


def test_a_transform_that_cannot_be_verified_is_used_with_a_warning(aligner):
    transform, (warning,) = aligner.read_transform(IDENTITY, read_image(make_head(seed=1)))
    assert np.array_equal(transform, np.eye(4)) and "Check the alignment" in warning


@pytest.mark.parametrize(
    "text",
    ["", "1 2 3", "0 0 0 0\n" * 4, "#Insight Transform File V1.0\nTransform: x", "nan 0 0 0\n" * 4],
)
def test_a_malformed_transform_file_is_named(aligner, moving, tmp_path, text):
    (path := tmp_path / "broken.txt").write_text(text)
    with pytest.raises(InputError, match=r"broken\.txt"):
        read_transform(path, aligner.reference, moving)


def test_real_visits_match_the_data_sets_registration_after_a_head_motion(real_data):
    directory = real_data / "visits" / "msljub-long-19"
    first, second, to_t1 = (
        np.loadtxt(directory / f"{name}.txt")
        for name in ("common-to-visit1-flair", "common-to-visit2-flair", "visit2-flair-to-t1")
    )
    flair = nib.load(directory / "visit1-flair.nii.gz")
    aligner = Aligner(read_image(directory / "visit2-t1.nii.gz"))
    moved = read_image(nib.Nifti1Image(flair.get_fdata(dtype=np.float32), POSE @ flair.affine))
    expected = POSE @ first @ np.linalg.inv(to_t1 @ second)
    assert measure_error(aligner.register_scan(moved), expected, aligner.head.points) < 1.5
