import glob
import json
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from heads import LESION_CENTRE_MM, make_head, make_lesion, make_pose
from phantoms import read_voxels, save_image
from scipy import ndimage
from test_manual import extract_code_blocks, extract_commands

import catch_mri
from catch_mri.core.errors import ConfigError, InputError
from catch_mri.core.options import Options
from catch_mri.inference import inpainter
from catch_mri.inference.engine import Fill
from catch_mri.inference.inpainter import Inpainter
from catch_mri.inputs import alignment
from catch_mri.inputs.person import MaskSource, read_person
from catch_mri.inputs.transform_files import format_itk_transform
from catch_mri.io.itk import FLIP_LPS_RAS
from catch_mri.qc import checks
from catch_mri.workflows.job_builders import derive_scan_names

pytestmark = pytest.mark.filterwarnings("ignore::catch_mri.CatchWarning")  # untrained weights

POSE = make_pose((6, -4, 8), (5, -7, 3))
OLD_LESION, NEW_LESION = (LESION_CENTRE_MM, 4.0), ((-7.0, -8.0, 0.0), 3.0)
THICK = (0.9, 0.9, 2.0)


def compute_dice(first, second):
    return 2 * np.count_nonzero(first & second) / (first.sum() + second.sum())


def draw_lesions(image, pose, *lesions, margin=1.0):
    masks = [make_lesion(image, pose, centre, radius + margin) for centre, radius in lesions]
    return np.any([read_voxels(mask) for mask in masks], axis=0)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Two visits. A lesion is new at the second, and each mask marks only its visit's novelty."""
    monkeypatch.chdir(tmp_path)
    first = make_head(lesions=[OLD_LESION])
    second = make_head("t1", POSE, lesions=[OLD_LESION, NEW_LESION], noise=3, noise_seed=1)
    flair = make_head("flair", POSE, spacing=THICK, lesions=[OLD_LESION, NEW_LESION])
    save_image(Path("v1/t1.nii.gz"), first)
    save_image(Path("v2/t1.nii.gz"), nib.Nifti1Image(2 * second.get_fdata(), second.affine))
    save_image(Path("v2/flair.nii.gz"), flair)
    save_image(Path("v1/mask.nii.gz"), make_lesion(first))
    save_image(Path("v2/mask.nii.gz"), make_lesion(flair, POSE, NEW_LESION[0], 4.0))


@pytest.fixture
def run(catch, tiny_weights):
    return lambda command: catch(*command.split(), "--weights", tiny_weights)


@pytest.fixture
def aligned(monkeypatch):
    """Skip registration where the headers already align the scans."""
    monkeypatch.setattr(alignment.Aligner, "register_scan", lambda self, scan: np.eye(4))


def test_all_scans_get_the_union_of_the_masks_and_one_anatomy(run, study):
    scans = "v2/flair.nii.gz v1/t1.nii.gz v2/t1.nii.gz"
    result = run(f"person {scans} --mask v1/mask.nii.gz v2/mask.nii.gz -o out --output-mask --json")
    assert result.code == 0, result.err
    names = [scan["name"] for scan in json.loads(result.out)["scans"]]
    assert names == ["v2_flair", "v1_t1", "v2_t1"]
    for path, name, pose in zip(scans.split(), names, (POSE, np.eye(4), POSE), strict=True):
        scan, filled = nib.load(path), nib.load(f"out/{name}-inpainted.nii.gz")
        used = read_voxels(f"out/{name}-mask-used.nii.gz") > 0
        assert np.array_equal(filled.affine, scan.affine)
        assert np.array_equal(read_voxels(filled)[~used], read_voxels(scan)[~used])
        assert compute_dice(used, draw_lesions(scan, pose, OLD_LESION, NEW_LESION)) > 0.85
        assert used[draw_lesions(scan, pose, OLD_LESION, NEW_LESION, margin=-0.5)].all()

    # ITK itself carries the second visit onto the first with the saved transform.
    first, second = (sitk.ReadImage(f"out/{name}-inpainted.nii.gz") for name in names[1:])
    moved = sitk.Resample(second, first, sitk.ReadTransform("out/v2_t1-transform.tfm"))
    core = draw_lesions(nib.load("v1/t1.nii.gz"), np.eye(4), OLD_LESION, NEW_LESION, margin=0)
    first_fill, second_fill = (
        ndimage.gaussian_filter(sitk.GetArrayFromImage(image).T, 1)[core]
        for image in (first, moved)
    )
    assert np.corrcoef(first_fill, second_fill)[0, 1] > 0.9
    assert second_fill.mean() / first_fill.mean() == pytest.approx(2, rel=0.1)


def test_mask_on_carries_a_one_voxel_lesion_and_its_transform_can_be_reused(run, study):
    flair = nib.load("v2/flair.nii.gz")
    voxels = np.zeros(flair.shape, np.uint8)
    voxels[30, 30, 12] = 1
    save_image(Path("voxel.nii"), nib.Nifti1Image(voxels, flair.affine))
    command = "inpaint v1/t1.nii.gz voxel.nii --mask-on v2/flair.nii.gz"
    assert run(f"{command} -o a.nii --output-transform a.tfm --output-mask used.nii").code == 0
    used = nib.load("used.nii")
    point = used.affine @ [*np.argwhere(read_voxels(used)).mean(axis=0), 1]
    expected = flair.affine @ [30, 30, 12, 1]
    assert np.linalg.norm(POSE @ point - expected) < 1
    saved = sitk.ReadTransform("a.tfm").TransformPoint((FLIP_LPS_RAS @ point)[:3])
    assert np.linalg.norm(saved - (FLIP_LPS_RAS @ expected)[:3]) < 1
    assert run(f"{command} -o b.nii --transform a.tfm").code == 0
    assert np.array_equal(read_voxels("a.nii"), read_voxels("b.nii"))
    for name, expected in (("a.json", "rigid"), ("b.json", "a supplied transform")):
        assert json.loads(Path(name).read_text())["InpaintingSettings"]["registration"] == expected


def test_another_persons_scan_is_refused_and_nothing_is_written(run, study):
    save_image(Path("v2/flair.nii.gz"), make_head("flair", POSE, seed=1, spacing=THICK))
    result = run("person v1/t1.nii.gz v2/flair.nii.gz --mask v2/mask.nii.gz -o out")
    assert result.code == 1 and "Registration of v2/flair.nii.gz" in result.err
    assert not list(Path().glob("out/*"))


def test_a_guide_restores_the_true_anatomy_with_the_scans_own_noise(study, tiny_weights):
    Path("pose.tfm").write_text(format_itk_transform(np.linalg.inv(POSE)))
    scan, truth = nib.load("v2/t1.nii.gz"), 2 * read_voxels(make_head("t1", POSE, noise=0))
    mask = draw_lesions(scan, POSE, OLD_LESION, NEW_LESION)
    options = {"guide": make_head(), "transform": "pose.tfm", "weights": tiny_weights}
    mean, sample = (
        read_voxels(catch_mri.inpaint(scan, mask, fill=fill, **options))[mask]
        for fill in ("mean", "anatomy")
    )
    assert np.std(mean - truth[mask]) < 0.2 * truth[mask].std()
    assert np.std(sample - mean) == pytest.approx(6, rel=0.3)


def test_a_guide_keeps_the_background_and_may_cover_part_of_the_mask(aligned, tiny_weights):
    scan, guide = make_head(), make_head(noise_seed=1).slicer[:, :, :26]
    mask = read_voxels(make_lesion(scan, centre=(16, 0, 0), radius=6)) > 0
    filled = read_voxels(catch_mri.inpaint(scan, mask, guide=guide, weights=tiny_weights))
    covered = mask & (np.arange(mask.shape[2]) < 26)
    assert np.isfinite(filled).all() and (filled != read_voxels(scan))[mask & ~covered].any()
    assert np.array_equal(filled[covered] == 0, read_voxels(scan)[covered] == 0)
    assert np.abs(filled - read_voxels(scan))[covered].mean() < 3


@pytest.mark.parametrize("contrast", ["t2", "flair"])
def test_a_guide_of_another_contrast_restores_the_anatomy(aligned, tiny_weights, contrast):
    scan, truth = (
        make_head(contrast, lesions=[OLD_LESION]),
        read_voxels(make_head(contrast, noise=0)),
    )
    mask = read_voxels(make_lesion(scan)) > 0
    filled = catch_mri.inpaint(scan, mask, guide=make_head(noise_seed=1), weights=tiny_weights)
    assert np.sqrt(np.mean((read_voxels(filled) - truth)[mask] ** 2)) < 0.35 * truth[mask].std()


def test_the_t1_is_filled_first_as_if_it_were_alone(aligned, tmp_path, tiny_weights):
    scans = [save_image(tmp_path / f"{name}.nii", make_head(name)) for name in ("t2", "t1")]
    mask = make_lesion(make_head())
    t2, t1 = catch_mri.inpaint_person(scans, mask, weights=tiny_weights)
    assert t1.transform is None and np.array_equal(t2.transform, np.eye(4))
    alone = catch_mri.inpaint(scans[1], mask, weights=tiny_weights)
    assert np.array_equal(read_voxels(alone), read_voxels(t1.image))


def test_a_guided_fill_ignores_the_voxels_under_the_mask(aligned, tiny_weights):
    scan, guide = make_head("t2"), make_head(noise_seed=1)
    mask = read_voxels(make_lesion(scan)) > 0
    voided = nib.Nifti1Image(np.where(mask, np.nan, scan.dataobj), scan.affine)
    first, second = (
        read_voxels(catch_mri.inpaint(each, mask, guide=guide, weights=tiny_weights))
        for each in (scan, voided)
    )
    assert np.array_equal(first, second)


@pytest.fixture
def exact_network(monkeypatch):
    def predict_truth(self, volume, mask, **_):
        """The true anatomy, with an SD of 3; no weights are trained on these phantoms."""
        mean = np.where(mask, make_head(noise=0).dataobj, volume.voxels)
        return Fill(mean, np.float32(3) * mask, mean)

    monkeypatch.setattr(Inpainter, "inpaint", predict_truth)
    monkeypatch.setattr(Inpainter, "predict_mean", predict_truth)


@pytest.mark.parametrize("lesions", [[], [OLD_LESION]])
def test_a_mask_is_flagged_unless_one_scan_shows_a_lesion(aligned, exact_network, lesions):
    scans = [make_head(), make_head(lesions=lesions, noise_seed=1)]
    results = catch_mri.inpaint_person(scans, make_lesion(scans[0]))
    assert (results[1].assessment.mask_status == "ok") == bool(lesions)
    assert (results[0].verdict == "doubtful") == (not lesions)


def test_no_scans_mean_fill_is_expected_to_have_edges(aligned, exact_network):
    """The reference shows no lesion, so the second scan is also compared with its unguided mean."""
    scans = [make_head(), make_head(lesions=[OLD_LESION], noise_seed=1)]
    with patch.object(checks, "check_lesions", wraps=checks.check_lesions) as check_lesions:
        catch_mri.inpaint_person(scans, make_lesion(scans[0]), fill="mean")
    assert [call.kwargs["expect_edges"] for call in check_lesions.mock_calls] == [False, False]


def test_a_mask_that_fits_two_misaligned_scans_needs_mask_on():
    pose = make_pose((0, 0, 15))
    first, second = make_head(), make_head("t1", pose)
    mask = make_lesion(second, pose)
    with pytest.raises(InputError, match=r"grid of several of the scans.*--mask-on"):
        read_person([first, second], [MaskSource(mask)], Options())
    person = read_person([first, second], [MaskSource(mask, second)], Options())
    assert compute_dice(person.subjects[0].mask, read_voxels(make_lesion(first)) > 0) > 0.9


def test_a_rerun_leaves_no_stale_file_and_may_reuse_its_transforms(run, study, monkeypatch):
    monkeypatch.setattr(alignment.Aligner, "register_scan", lambda self, scan: POSE)
    command = "person v1/t1.nii.gz v2/flair.nii.gz -o out --reference v1/t1.nii.gz"
    assert run(f"{command} --mask v1/mask.nii.gz --output-mask").code == 0
    result = run(f"{command} --mask v2/mask.nii.gz --transform out/flair-transform.tfm")
    assert result.code == 0, result.err
    assert np.array_equal(read_voxels("out/flair-mask-used.nii.gz"), read_voxels("v2/mask.nii.gz"))


def test_a_guide_that_misses_the_lesion_is_refused(aligned):
    scan = make_head()
    with pytest.raises(InputError, match="outside the field of view of the guide"):
        catch_mri.inpaint(scan, make_lesion(scan), guide=scan.slicer[:, :, :18])


def test_another_source_does_not_replace_a_result(run, study):
    command = "person {0}/t1.nii.gz --mask v1/mask.nii.gz -o out"
    assert run(command.format("v1")).code == run(command.format("v1")).code == 0
    before = Path("out/t1-inpainted.nii.gz").read_bytes()
    result = run(command.format("v2"))
    assert result.code == 1 and "was made from a scan other than" in result.err
    assert Path("out/t1-inpainted.nii.gz").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mask-on v1/t1.nii.gz v2/t1.nii.gz", "1 masks and 2 --mask-on"),
        ("--reference v2/flair.nii.gz", "not one of the scans"),
        ("--guide v1/t1.nii.gz", "without the lesion"),
        ("--transform v2/t1.nii.gz=identity", "needs --reference"),
        ("--mask-on v2/flair.nii.gz --transform a.tfm", "must be SCAN=FILE"),
    ],
)
def test_contradictory_arguments_are_usage_errors(run, study, arguments, message):
    result = run(f"person v1/t1.nii.gz v2/t1.nii.gz --mask v1/mask.nii.gz -o out {arguments}")
    assert result.code == 2 and message in result.err


def test_output_names_are_distinct():
    assert derive_scan_names([Path("a/t1.nii.gz"), Path("b/t2.mgz")]) == ["t1", "t2"]
    assert derive_scan_names([Path("p/a/T1.nii"), Path("p/b/c/t1.nii")]) == ["a_T1", "b_c_t1"]
    with pytest.raises(ConfigError, match="both be written"):
        derive_scan_names([Path("a/t1.nii"), Path("a/t1.mgz")])


def test_the_manual_takes_a_raw_study_to_filled_scans(catch, tmp_path, monkeypatch, tiny_weights):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inpainter, "DEFAULT_WEIGHTS_PATH", tiny_weights)
    save_image(Path("p01/healthy.nii.gz"), make_head("t1", make_pose((0, 5, 0)), noise_seed=1))
    for visit, pose in (("visit1", np.eye(4)), ("visit2", POSE)):
        flair = make_head("flair", pose, spacing=THICK, lesions=[OLD_LESION])
        save_image(Path("p01", visit, "t1.nii.gz"), make_head("t1", pose, lesions=[OLD_LESION]))
        save_image(Path("p01", visit, "flair.nii.gz"), flair)
        save_image(Path("p01", visit, "lesions.nii.gz"), make_lesion(flair, pose))
    for command in extract_commands("longitudinal"):
        result = catch(*(path for word in command for path in sorted(glob.glob(word)) or [word]))  # noqa: PTH207
        assert result.code == 0, result.err
    exec("\n".join(extract_code_blocks("longitudinal", "python")), {})
    assert len(list(Path("filled/p01").glob("visit?_*-inpainted.nii.gz"))) == 4
    assert np.abs(read_voxels("t1-guided.nii.gz") - read_voxels(make_head())).max() < 15
