import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from phantoms import make_brain, make_image, make_sphere, read_voxels, save_image

import catch_mri
from catch_mri.core.options import Options
from catch_mri.core.volume import allocate_sparse
from catch_mri.inference.inpainter import Inpainter
from catch_mri.workflows import filling

pytestmark = pytest.mark.filterwarnings("ignore::catch_mri.CatchWarning")  # untrained weights


def test_paths_images_and_the_command_give_one_result(catch, pair, tmp_path, tiny_weights):
    catch("inpaint", *pair, "-o", tmp_path / "out.nii", "--weights", tiny_weights)
    scan = make_image(make_brain())
    for arguments in (pair, map(str, pair), map(nib.load, pair), (scan, make_image(make_sphere()))):
        filled = catch_mri.inpaint(*arguments, weights=tiny_weights)
        assert np.array_equal(read_voxels(filled), read_voxels(tmp_path / "out.nii"))
    assert np.array_equal(read_voxels(scan), make_brain())


def test_a_scaled_scan_stays_exact_when_the_caller_saves_it(pair, tmp_path, tiny_weights):
    scaled = nib.Nifti1Image(make_brain(), make_image(make_brain()).affine, dtype=np.int16)
    scan = save_image(tmp_path / "scaled.nii", scaled)
    out = save_image(tmp_path / "out.nii", catch_mri.inpaint(scan, pair[1], weights=tiny_weights))
    assert np.array_equal(read_voxels(out)[~make_sphere()], read_voxels(scan)[~make_sphere()])


def test_a_scaling_set_on_an_array_applies_to_the_saved_result(pair, tmp_path, tiny_weights):
    image = make_image(make_brain().astype(np.int16))
    image.header.set_slope_inter(2, 10)
    filled = catch_mri.inpaint(image, pair[1], weights=tiny_weights)
    actual = read_voxels(save_image(tmp_path / "out.nii", filled))
    assert np.array_equal(actual[~make_sphere()], (2 * read_voxels(image) + 10)[~make_sphere()])


def test_a_callers_thread_or_autocast_does_not_change_the_fill(pair, tiny_weights):
    def fill():
        return read_voxels(catch_mri.inpaint(*pair, weights=tiny_weights, fill="mean"))

    with ThreadPoolExecutor(1) as pool, torch.autocast("cpu", torch.bfloat16):
        in_thread, in_autocast = pool.submit(fill).result(), fill()
    np.testing.assert_allclose([in_thread, in_autocast], [fill()] * 2, atol=0.01)


def test_a_call_in_another_thread_leaves_the_callers_autocast_on(pair, tiny_weights, monkeypatch):
    check_fills, fill = (
        filling._check_fills,
        partial(catch_mri.inpaint, *pair, weights=tiny_weights),
    )

    def check_after_a_concurrent_call(*arguments):
        monkeypatch.setattr(filling, "_check_fills", check_fills)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fill).result()
        return check_fills(*arguments)

    monkeypatch.setattr(filling, "_check_fills", check_after_a_concurrent_call)
    with torch.autocast("cpu", torch.bfloat16):
        fill()
        assert torch.is_autocast_enabled("cpu")


def test_another_default_dtype_is_refused(pair, tiny_weights, monkeypatch):
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.float64)
    with pytest.raises(catch_mri.CatchError, match="default dtype"):
        catch_mri.inpaint(*pair, weights=tiny_weights)


def test_a_mixed_case_extension_never_opens_another_file(pair, tmp_path):
    save_image(tmp_path / "scan.nii.gz", make_image(make_brain()))
    path = shutil.copy(
        save_image(tmp_path / "copy.nii.gz", nib.load(pair[0])), tmp_path / "scan.Nii.gz"
    )
    with pytest.raises(catch_mri.CatchError, match=r"rename \.Nii to \.nii"):
        catch_mri.inpaint(path, pair[1])


def test_a_failed_sparse_allocation_is_a_memory_error():
    with pytest.raises(MemoryError):
        allocate_sparse((2**20,) * 3, bool, "F")


def test_the_seed_decides_the_fill(pair, tiny_weights):
    first, again, other = (
        read_voxels(catch_mri.inpaint(*pair, weights=tiny_weights, seed=seed)) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_uncertainty_is_confined_to_the_mask(pair, tiny_weights):
    _, uncertainty = catch_mri.inpaint_with_uncertainty(*pair, weights=tiny_weights)
    assert (
        read_voxels(uncertainty)[make_sphere()].mean() > 0
        and not read_voxels(uncertainty)[~make_sphere()].any()
    )


def test_the_model_stays_loaded_until_its_file_changes(tmp_path, tiny_weights):
    options = Options(weights=shutil.copy(tiny_weights, tmp_path))
    assert Inpainter(options).model is Inpainter(options).model
    (tmp_path / tiny_weights.name).write_bytes(b"damaged")
    with pytest.raises(catch_mri.CatchError, match=tiny_weights.name):
        Inpainter(options)


def test_an_empty_mask_returns_a_copy(tiny_weights):
    scan = make_image(make_brain())
    filled = catch_mri.inpaint(scan, np.zeros(scan.shape, bool), weights=tiny_weights)
    assert np.array_equal(filled.dataobj, scan.dataobj)
    assert not np.shares_memory(filled.dataobj, scan.dataobj)


def test_simpleitk_images_come_back_as_simpleitk_images(pair, tiny_weights):
    scan, mask = map(sitk.ReadImage, pair)
    expected = read_voxels(catch_mri.inpaint(*pair, weights=tiny_weights))
    for each in (mask, sitk.GetArrayFromImage(mask) > 0):
        filled = catch_mri.inpaint(scan, each, weights=tiny_weights)
        assert np.array_equal(sitk.GetArrayFromImage(filled).T, expected)
        assert filled.IsSameImageGeometryAs(scan)


def test_the_result_object_describes_the_fill(pair, tiny_weights):
    second = make_sphere((12, 20, 20), 0)
    result = catch_mri.inpaint_scan(pair[0], [second], dilate=1, weights=tiny_weights)
    assert isinstance(result, catch_mri.ScanResult)
    assert (result.given_volume_ml, result.used_volume_ml) == pytest.approx((0.001, 0.027))
    assert np.array_equal(read_voxels(result.mask) > 0, read_voxels(result.image) != make_brain())
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_mask_over_healthy_tissue_warns_at_the_callers_line():
    healthy = make_brain()
    with pytest.warns(catch_mri.CatchWarning, match="(?i)lesion") as records:
        result = catch_mri.inpaint_scan(make_image(healthy), make_sphere(), fill="mean")
    assert result.verdict == "doubtful" and records[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        voided = make_image(healthy * ~make_sphere())
        assert catch_mri.inpaint_scan(voided, make_sphere(), fill="mean").verdict == "ok"


@pytest.mark.parametrize(("is_ignored", "expected_count"), [(False, 2), (True, 0)])
def test_every_scan_of_a_loop_warns_unless_the_caller_filters(
    tiny_weights, is_ignored, expected_count
):
    scan = make_image(make_brain())
    with warnings.catch_warnings(record=True) as records:
        warnings.resetwarnings()  # Python's default, in place of pytest's filters
        if is_ignored:
            warnings.simplefilter("ignore", catch_mri.CatchWarning)
        for _ in range(2):
            catch_mri.inpaint(scan, np.zeros(scan.shape, bool), weights=tiny_weights)
    assert sum("is empty" in str(record.message) for record in records) == expected_count
