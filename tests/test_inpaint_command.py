import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from phantoms import (
    SHAPE,
    make_affine,
    make_brain,
    make_image,
    make_sphere,
    read_voxels,
    save_image,
)
from scipy import ndimage

from catch_mri.inference.inpainter import Inpainter
from catch_mri.qc.results import Checks
from catch_mri.workflows import filling


@pytest.fixture
def inpaint(catch, tiny_weights, monkeypatch):
    monkeypatch.setattr(filling, "run_checks", lambda *_, **__: Checks())  # untrained weights fail
    return lambda *arguments: catch("inpaint", *arguments, "--weights", tiny_weights)


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "catch_mri", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}


def test_help_loads_no_heavy_library():
    imported = list_imported_modules("--help")
    assert "typer" in imported and not imported & {"torch", "numpy", "nibabel", "rich"}


def test_a_plain_fill_loads_no_registration_or_plotting_library(pair, tmp_path, tiny_weights):
    output = tmp_path / "out.nii"
    imported = list_imported_modules("inpaint", *pair, "-o", output, "--weights", tiny_weights)
    assert "torch" in imported and not imported & {"SimpleITK", "matplotlib"}


def test_relative_paths_with_spaces(inpaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan, mask = (
        save_image(Path("my scans/tête 1.nii"), make_brain(), 2),
        save_image(Path("a b.nii"), make_sphere(), 2),
    )
    run = inpaint(scan, mask, "-o", "new directory/out.nii.gz")
    assert (run.code, run.err) == (0, "")
    assert f"Filled {make_sphere().sum() * 0.008:.3g} ml (mask > 0.5)" in run.out
    assert nib.load("new directory/out.nii.gz").shape == SHAPE


def test_exactly_the_dilated_mask_changes(inpaint, pair, tmp_path):
    inpaint(*pair, "-o", tmp_path / "out.nii", "--dilate", 1, "--uncertainty", tmp_path / "sd.mgz")
    dilated = ndimage.binary_dilation(make_sphere(), np.ones((3, 3, 3)))
    assert np.array_equal(read_voxels(tmp_path / "out.nii") != make_brain(), dilated)
    assert not read_voxels(tmp_path / "sd.mgz")[~dilated].any()


def test_both_forms_are_kept_when_they_differ(inpaint, pair, tmp_path):
    scan = make_image(make_brain())
    scan.set_qform(qform := make_affine() @ np.diag([-1, 1, 1, 1]), "scanner")
    run = inpaint(save_image(pair[0], scan), pair[1], "-o", tmp_path / "out.nii")
    header = nib.load(tmp_path / "out.nii").header
    assert "sform was used" in run.err
    assert np.allclose(header.get_qform(), qform) and np.allclose(header.get_sform(), make_affine())


def test_an_empty_mask_gives_a_copy_and_a_warning(inpaint, pair, tmp_path):
    save_image(pair[1], np.zeros(SHAPE, bool))
    run = inpaint(*pair, "-o", tmp_path / "out.nii", "--qc", tmp_path / "qc.png")
    assert run.code == 0 and "is empty" in run.err and "Filled 0 ml" in run.out
    assert np.array_equal(read_voxels(tmp_path / "out.nii"), make_brain())


def test_a_rerun_replaces_the_old_result_and_reports_it(inpaint, pair, tmp_path):
    inpaint(*pair, "-o", out := tmp_path / "out.nii")
    save_image(pair[1], other := make_sphere((12, 20, 20)))
    assert "Replaced" in inpaint(*pair, "-o", out).out
    assert np.array_equal(read_voxels(out) != make_brain(), other)


def test_rounding_for_mgz_gives_a_warning(inpaint, pair, tmp_path):
    save_image(pair[0], make_brain().astype(np.float64) / 3)
    assert "float32" in inpaint(*pair, "-o", tmp_path / "out.mgz").err


@pytest.mark.parametrize(
    ("command", "code", "expected"),
    [
        ("absent.nii mask.nii.gz -o out.nii", 1, "absent.nii"),
        ("t1.nii.gz . -o out.nii", 1, "directory"),
        ("mask.nii.gz t1.nii.gz -o out.nii", 1, "swapped"),
        ("t1.nii.gz mask.nii.gz -o t1.nii.gz", 1, "replace the input t1.nii.gz"),
        ("pair.hdr mask.nii.gz -o pair.img", 1, "replace the input pair.hdr"),
        ("t1.nii.gz mask.nii.gz -o out.nii --uncertainty out.nii", 1, "out.nii"),
        ("t1.nii.gz mask.nii.gz -o out.txt", 1, "out.txt"),
        ("t1.nii.gz mask.nii.gz -o out.nii --uncertainty t1.nii.gz/sd.nii", 1, "sd.nii"),
        ("t1.nii.gz mask.nii.gz -o out.nii --uncertainty sd.nii --samples 1", 2, "--samples"),
        ("t1.nii.gz -o out.nii", 2, "--mask"),
        ("t1.nii.gz mask.nii.gz -o out.nii --output-mask mask.nii.gz", 1, "replace the input"),
        ("t1.nii.gz mask.nii.gz -o pair.hdr --guide pair.img", 1, "replace the input"),
        ("t1.nii.gz mask.nii.gz -o out.nii --output-transform a.tfm", 2, "--mask-on"),
        ("t1.nii.gz mask.nii.gz -o out.nii --transform a.tfm", 2, "a.tfm"),
        ("t1.nii.gz mask.nii.gz -o out.nii --qc qc.pdf", 2, "qc.pdf"),
        ("t1.nii.gz mask.nii.gz -o out.nii --fill best", 2, "Choose from anatomy, mean, white"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(
    inpaint, pair, monkeypatch, command, code, expected
):
    monkeypatch.chdir(pair[0].parent)
    save_image(Path("pair.hdr"), make_brain())
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run = inpaint(*command.split())
    assert run.code == code and expected in run.err and run.err.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_full_disk_leaves_no_file(inpaint, pair, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # the write fails part-way
    try:
        run = inpaint(*pair, "-o", tmp_path / "out" / "filled.nii")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.code == 1 and "filled.nii" in run.err
    assert not list((tmp_path / "out").iterdir())


def test_the_threshold_is_reported_as_applied(inpaint, pair, tmp_path):
    soft = ndimage.gaussian_filter(make_sphere().astype(float), 1.5)
    save_image(pair[1], np.rint(100 * soft / soft.max()).astype(np.uint8))
    assert "(mask > 50)" in inpaint(*pair, "-o", tmp_path / "out.nii").out
    assert "mask > 50" in json.loads((tmp_path / "out.json").read_text())["InpaintingMethods"]


def test_several_masks_mean_their_union(inpaint, pair, tmp_path):
    other = save_image(tmp_path / "other.nii", make_sphere((12, 20, 20)))
    output, used = tmp_path / "out.nii", tmp_path / "used.nii"
    inpaint(pair[0], "--mask", pair[1], "--mask", other, "-o", output, "--output-mask", used)
    expected = make_sphere() | make_sphere((12, 20, 20))
    assert np.array_equal(read_voxels(used), expected)
    assert np.array_equal(read_voxels(output) != make_brain(), expected)


def test_every_image_gets_a_sidecar_without_local_paths(inpaint, pair, tmp_path):
    save_image(pair[1], np.zeros(SHAPE, bool))  # its warning names the files by their paths
    filled, sd, used = (tmp_path / name for name in ("out.nii.gz", "sd.nii", "used.mgz"))
    inpaint(*pair, "-o", filled, "--uncertainty", sd, "--output-mask", used, "--seed", 7)
    for name in ("out", "sd", "used"):
        text = (tmp_path / f"{name}.json").read_text()
        assert json.loads(text)["InpaintingSettings"]["seed"] == 7
        assert "t1.nii.gz" in text and str(tmp_path) not in text


def test_a_sidecar_never_replaces_another_files_json(inpaint, pair, tmp_path):
    (tmp_path / "notes.json").write_text("[]")
    for name in ("t1.mgz", "notes.nii", "out.nii", "out.mgz", "out.nii"):
        assert inpaint(*pair, "-o", tmp_path / name).code == 0
    names = {path.name for path in tmp_path.glob("*.json")}
    assert names == {"t1.mgz.json", "notes.json", "notes.nii.json", "out.json", "out.mgz.json"}
    assert (tmp_path / "notes.json").read_text() == "[]"


@pytest.mark.parametrize(
    ("flags", "fail_on", "code"),
    [([], "doubtful", 0), ([], "warning", 3), (["Wrong."], "doubtful", 3), (["Wrong."], None, 0)],
)
def test_json_and_fail_on(inpaint, pair, tmp_path, monkeypatch, flags, fail_on, code):
    monkeypatch.setattr(filling, "run_checks", lambda *_, **__: Checks(flags=flags))
    save_image(pair[0], make_brain().astype(np.float64) / 3)  # .mgz rounds it, with a warning
    output = tmp_path / "out.mgz"
    run = inpaint(*pair, "-o", output, "--json", *(["--fail-on", fail_on] if fail_on else []))
    (report,) = json.loads(run.out)["scans"]
    assert run.code == code and output.is_file() and report["outputs"][0] == str(output)
    assert report["verdict"] == ("doubtful" if flags else "warning") and report["flags"] == flags


@pytest.mark.parametrize(
    "error",
    [MemoryError(), torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory"), None],
)
def test_running_out_of_memory_is_one_line(inpaint, pair, tmp_path, monkeypatch, error):
    def allocate(*_, **__):
        if error is None:
            torch.empty(2**60, dtype=torch.uint8)
        raise error

    monkeypatch.setattr(Inpainter, "inpaint", allocate)
    run = inpaint(*pair, "-o", tmp_path / "out.nii")
    assert run.code == 1 and "not enough memory" in run.err and run.err.count("\n") == 1


def test_the_review_page_names_every_mask(catch, pair, tmp_path, tiny_weights):
    second = save_image(tmp_path / "Jane Roe" / "second.nii", np.zeros_like(make_sphere()))
    outputs = ("-o", tmp_path / "out.nii", "--qc", tmp_path / "qc.html")
    assert catch("inpaint", *pair, "--mask", second, *outputs, "--weights", tiny_weights).code == 0
    page = (tmp_path / "qc.html").read_text()
    assert '["t1.nii.gz", "mask.nii.gz", "second.nii"]' in page and "Jane" not in page
