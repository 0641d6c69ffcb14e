import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from phantoms import make_brain, make_sphere, read_voxels, save_image
from scipy import ndimage

from catch_mri.io.images import read_image
from catch_mri.workflows.fastsurfer import compute_conformed_grid, conform_mask, force_conforming

KINDS = ("result", "mask", "original_image", "masked_image")
LIA = [[-1, 0, 0], [0, 0, 1], [0, -1, 0]]


def list_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in files}


def sample_as_surface_step(mask, scan_shape, scan_affine, points):
    """Sample at RAS `points` as FastSurfer's surface step does, ignoring the mask's affine.

    Its vertices are relative to the scan's centre, and it maps them by `vox2ras_tkr`.
    """
    vertices = points - apply_affine(scan_affine, np.divide(scan_shape, 2))
    voxels = np.asarray(mask.dataobj)
    to_surface = nib.MGHImage(voxels, mask.affine).header.get_vox2ras_tkr()
    indices = np.rint(apply_affine(np.linalg.inv(to_surface), vertices)).astype(int)
    return voxels[tuple(indices.T)]


@pytest.mark.parametrize(
    "flags",
    [
        ("-i", "-m", "-o"),
        ("--input_image", "--lesion_mask", "--output_directory"),
        ("--t1", "--mask_image", "--sd"),
    ],
)
def test_neurolits_flags_give_its_files(catch, pair, tmp_path, tiny_weights, flags):
    lesion, directory = make_sphere(), tmp_path / "out"
    save_image(pair[1], 0.2 * lesion)  # neuroLIT takes every value above 0
    arguments = [word for flag in zip(flags, (*pair, directory), strict=True) for word in flag]
    arguments += ["--keepgeom", "--slow", "--batch_size", 4, "--scheduler", "ddim"]
    arguments += ["--num_inference_steps", 50, "--num_resample_steps=1", "--num_resample_jumps", 9]
    assert catch("lit", *arguments, "--weights", tiny_weights).code == 0
    volumes = [f"inpainting_volumes/inpainting_{kind}.nii.gz" for kind in KINDS]
    pictures = [f"inpainting_images/inpainting_{kind}.png" for kind in KINDS]
    assert list_files(directory) == {*volumes, *pictures}
    result, mask, original, masked = (read_voxels(directory / name) for name in volumes)
    assert np.array_equal(mask, lesion) and np.array_equal(result != make_brain(), lesion)
    assert np.array_equal(original, make_brain()) and np.array_equal(masked, original * ~lesion)


@pytest.mark.parametrize("command", ["lit", "regions"])
def test_v_prints_the_version(catch, command):
    assert catch(command, "-v").out == catch("--version").out


def test_a_fastsurfer_subject_gets_the_given_and_the_conformed_mask(
    catch, pair, tmp_path, tiny_weights
):
    directory = tmp_path / "subject"
    flags = ("--sd", directory, "--fastsurfer_dir", "--dilate", 2, "--weights", tiny_weights)
    for mask in (pair[1], directory / "mri/orig/mask.lit.nii.gz"):
        assert catch("lit", "-i", pair[0], "-m", mask, *flags).code == 0
    assert list_files(directory) == {
        "mri/inpainted.lit.nii.gz",
        "mri/mask.lit.nii.gz",
        "mri/orig/mask.lit.nii.gz",
        "mri/orig/inpainting_original_image.lit.nii.gz",
        "mri/orig/inpainting_masked_image.lit.nii.gz",
        *(f"scripts/inpainting_{kind}.lit.png" for kind in KINDS),
    }
    assert np.array_equal(read_voxels(directory / "mri/orig/mask.lit.nii.gz"), make_sphere())
    scan = nib.load(directory / "mri/inpainted.lit.nii.gz")
    points = apply_affine(scan.affine, np.moveaxis(np.indices(scan.shape), 0, -1).reshape(-1, 3))
    conformed = nib.load(directory / "mri/mask.lit.nii.gz")
    marked = sample_as_surface_step(conformed, scan.shape, scan.affine, points)
    dilated = ndimage.binary_dilation(make_sphere(), np.ones((3, 3, 3)), iterations=2)
    assert np.array_equal(marked.reshape(scan.shape), dilated)


# The expected grids are what neuroLIT 0.7.0's `conform` returns with --fastsurfer_dir's settings.
@pytest.mark.parametrize(
    ("shape", "spacings", "angles", "size", "spacing", "origin"),
    [
        ((40, 48, 36), (1, 1, 1), (0, 0, 0), 256, 1, (118, -92, 153)),
        ((41, 47, 35), (1, 1, 1), (0.3, -0.2, 0.1), 256, 1, (106.911, -89.597, 157.41)),
        ((40, 48, 12), (0.96, 0.96, 5), (0, 0, 0.2), 256, 1, (117.2, -99.379, 168.979)),
        ((40, 48, 36), (0.8, 0.8, 0.8), (0.1, 0, 0), 256, 0.8, (86.403, -69.699, 123.8)),
        ((40, 48, 60), (0.7, 0.7, 3.3), (0, 0.1, 0), 283, 0.7, (92.864, -70.25, 203.158)),
        ((40, 48, 90), (1.2, 1.2, 3), (0, 0, 0), 270, 1, (129, -94.2, 277)),
        ((320, 30, 30), (0.8, 0.8, 0.8), (0, 0, 0), 320, 0.8, (226, -104, 147)),
    ],
)
def test_the_conformed_grid_equals_neurolits(shape, spacings, angles, size, spacing, origin):
    affine = from_matvec(euler2mat(*angles) * spacings, [-30, 12, 7]).astype(np.float32)
    actual_shape, actual_affine = compute_conformed_grid(shape, affine.astype(float))
    assert actual_shape == (size,) * 3
    assert actual_affine == pytest.approx(
        from_matvec(np.multiply(LIA, float(spacing)), origin), abs=1e-3
    )


@settings(max_examples=15)
@given(
    st.tuples(*[st.floats(-3, 3)] * 3),
    st.tuples(*[st.sampled_from([0.7, 0.9, 0.96, 1, 1.3, 4])] * 3),
    st.sampled_from([1, -1]),
)
def test_the_surface_step_finds_the_lesion_on_any_grid(angles, spacings, handedness):
    shape = (41, 48, 35)
    affine = from_matvec(handedness * euler2mat(*angles) * spacings, [-70, 20, 5])
    mask = conform_mask(make_sphere(radius=5, shape=shape), affine).to_nibabel()
    inside = make_sphere(radius=3.5, shape=shape)
    outside = ~make_sphere(radius=6.5, shape=shape)
    for voxels, expected in ((inside, 1), (outside, 0)):
        points = apply_affine(affine, np.argwhere(voxels))
        assert (sample_as_surface_step(mask, shape, affine, points) == expected).all()


@pytest.mark.parametrize(("angle", "expected"), [(0, np.uint8), (0.1, np.int16)])
def test_an_oblique_8_bit_cube_does_not_pass_as_conformed(angle, expected):
    voxels = np.full((256,) * 3, 200, np.uint8)
    scan = read_image(nib.Nifti1Image(voxels, from_matvec(euler2mat(angle) @ LIA)))
    written = force_conforming(scan).to_nibabel()
    assert written.get_data_dtype() == expected and np.array_equal(written.dataobj, voxels)


@pytest.mark.parametrize(
    ("command", "default"), [("lit", "0]"), ("regions", "0]"), ("inpaint", "0.5,")]
)
def test_the_help_gives_the_commands_own_threshold(catch, command, default):
    assert f"are lesion [{default}" in " ".join(catch(command, "--help").out.split())
