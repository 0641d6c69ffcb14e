"""`catch bids` from end to end."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from cohorts import (
    SHAPE,
    compute_dice,
    find_files_containing,
    read_column,
    read_tree,
    write_mask,
    write_scan,
    write_table,
)
from heads import make_head, make_lesion, make_pose
from phantoms import make_brain, read_voxels, save_image

MASK_RADII = {"1": 3, "2": 2}


def write_dataset(root, subjects=("01", "02"), seed=0):
    for subject in subjects:
        for session, radius in MASK_RADII.items():
            stem = f"sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}"
            write_scan(root / f"{stem}_T1w.nii.gz", seed)
            write_mask(root / f"{stem}_label-lesion_roi.nii.gz", radius)
    return root


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "my study")


@pytest.fixture
def results(dataset):
    return dataset / "derivatives" / "catch"


@pytest.fixture
def run_bids(catch, dataset, results, tiny_weights):
    def run(*flags, source=dataset, output_directory=results):
        fill_flags = ("--weights", tiny_weights, "--fill", "mean")
        return catch("bids", source, output_directory, "participant", *fill_flags, *flags)

    return run


def assert_valid_dataset(directory):
    if not (validator := shutil.which("bids-validator-deno")):
        pytest.skip("bids-validator-deno is not on PATH")
    run = subprocess.run([validator, directory], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


def test_each_session_gets_its_own_mask_and_sidecars(run_bids, dataset, results, tmp_path):
    assert run_bids("--seed", 7).code == 0
    for session in MASK_RADII:
        stem = f"sub-02/ses-{session}/anat/sub-02_ses-{session}"
        mask = read_voxels(dataset / f"{stem}_label-lesion_roi.nii.gz")
        filled = read_voxels(results / f"{stem}_desc-inpainted_T1w.nii.gz")
        assert np.array_equal(filled != make_brain(SHAPE), mask)
        used_mask = results / f"{stem}_label-lesion_desc-inpainted_mask.nii.gz"
        assert np.array_equal(read_voxels(used_mask), mask)
        sidecar = json.loads((results / f"{stem}_desc-inpainted_T1w.json").read_text())
        assert sidecar["Sources"][0] == f"bids:source:{stem}_T1w.nii.gz"
        assert sidecar["InpaintingSettings"]["seed"] == 7 and sidecar["SkullStripped"]
    description = json.loads((results / "dataset_description.json").read_text())
    assert description["DatasetLinks"] == {"source": "../.."}
    assert find_files_containing(results, tmp_path) == []
    assert "4 unchanged" in run_bids("--seed", 7).out  # its own masks are not candidates


def test_the_customary_flags_select_cases(run_bids, results):
    flags = ("--skip_bids_validator", "--subject-label", "sub-01", "02", "--session-label", "1")
    assert run_bids(*flags).code == 0
    assert read_column(results) == {"sub-01_ses-1": "filled", "sub-02_ses-1": "filled"}


def test_a_scan_without_a_mask_fails_or_is_skipped(run_bids, dataset, results, tmp_path):
    next(dataset.glob("sub-01/ses-2/anat/*roi*")).unlink()
    for flags, code, status in (([], 1, "failed"), (["--skip-unmasked"], 0, "skipped")):
        run = run_bids(*flags)
        assert run.code == code and "sub-01_ses-2_T1w.nii.gz has no lesion mask" in run.err
        assert read_column(results)["sub-01_ses-2"] == status
        assert find_files_containing(results, tmp_path) == []


def test_one_corrected_mask_keeps_the_other_results(run_bids, results, tmp_path):
    run_bids()
    for rater, subject in (("first", "01"), ("second", "02")):
        write_mask(tmp_path / rater / f"sub-{subject}_ses-1_desc-lesion_mask.nii", radius=4)
        assert run_bids("--masks", tmp_path / rater, "--skip-unmasked").code == 0
    assert list(read_column(results).values()) == ["earlier run"] * 2 + ["filled", "earlier run"]
    assert not list(results.rglob("*.stale"))
    links = json.loads((results / "dataset_description.json").read_text())["DatasetLinks"]
    sidecars = list(results.rglob("*_T1w.json"))
    assert len(sidecars) == 4
    for sidecar in sidecars:
        for source in json.loads(sidecar.read_text())["Sources"]:
            _, name, path = source.split(":")
            assert (results / links[name] / path).is_file()


def test_the_summary_gives_both_volumes_and_mixed_settings(run_bids, results):
    run_bids("--dilate", 1, "--session-label", "1")
    run = run_bids("--dilate", 1, "--session-label", "1", "--participant-label", "02", "--seed", 5)
    assert "different settings (seed)" in run.err
    assert read_column(results, "seed") == {"sub-01_ses-1": "0", "sub-02_ses-1": "5"}
    used_mask = read_voxels(results / read_column(results, "mask_used")["sub-01_ses-1"])
    assert read_column(results, "lesion_ml")["sub-01_ses-1"] == "0.123"  # a sphere of radius 3
    assert float(read_column(results, "filled_ml")["sub-01_ses-1"]) == used_mask.sum() / 1000 > 0.2
    assert (results / "catch-methods.txt").read_text().count("1 of 2 scans") == 2


def test_no_other_dataset_is_written_to(run_bids, dataset, tmp_path):
    write_table(tmp_path / "fmriprep" / "dataset_description.json", "{}")
    before = read_tree(tmp_path)
    for directory in (dataset, dataset / "sub-01", dataset / "derivatives", tmp_path / "fmriprep"):
        assert run_bids(output_directory=directory).code == 1
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("subject", ["01", "03"])
def test_a_second_site_is_refused_and_a_moved_dataset_is_not(run_bids, dataset, tmp_path, subject):
    results = tmp_path / "results"
    run_bids("--session-label", "1", output_directory=results)
    before = read_tree(results)
    moved = dataset.rename(tmp_path / "moved")
    other_site = write_dataset(tmp_path / "other site", [subject], seed=1)
    run = run_bids(source=other_site, output_directory=results)
    assert run.code == 1 and "another dataset" in run.err and read_tree(results) == before
    assert (
        "2 unchanged"
        in run_bids("--session-label", "1", source=moved, output_directory=results).out
    )


def test_a_dry_run_prints_the_pairings_and_writes_nothing(run_bids, dataset, tmp_path):
    candidate = write_mask(dataset / "sub-01/ses-1/anat/sub-01_ses-1_desc-perilesional_mask.nii")
    before = read_tree(tmp_path)
    run = run_bids("--dry-run")
    assert run.code == 0 and f"{candidate} was not used" in run.err
    assert "mask  " + str(next(dataset.glob("sub-02/ses-2/anat/*roi*"))) in run.out
    document = json.loads(run_bids("--dry-run", "--json", "--longitudinal").out)
    assert [len(job["scans"]) for job in document["jobs"]] == [2, 2]
    assert read_tree(tmp_path) == before


@pytest.fixture
def raw_study(tmp_path):
    """A patient with two unaligned sessions and a mask on a T2w, a control, and the true masks."""
    root, true_masks = tmp_path / "raw", {}
    scans = {
        "ses-1/anat/sub-01_ses-1_T1w.nii.gz": ("t1", make_pose()),
        "ses-1/anat/sub-01_ses-1_T2w.nii.gz": ("t2", make_pose((0, 0, 6), (4, -2, 1))),
        "ses-2/anat/sub-01_ses-2_T1w.nii": ("t1", make_pose((5, 0, 0), (-3, 2, 0))),
    }
    for name, (contrast, pose) in scans.items():
        image = make_head(contrast, pose)
        save_image(root / "sub-01" / name, image)
        true_masks[name.rpartition("/")[2].partition(".")[0]] = make_lesion(image, pose)
    mask = "derivatives/masks/sub-01/ses-1/anat/sub-01_ses-1_T2w_desc-lesion_mask.nii.gz"
    save_image(root / mask, true_masks["sub-01_ses-1_T2w"])
    write_scan(root / "sub-02/ses-1/anat/sub-02_ses-1_T1w.nii.gz")
    write_table(root / "dataset_description.json", '{"Name": "Study", "BIDSVersion": "1.10.0"}')
    write_table(root / "participants.tsv", "participant_id", "sub-01", "sub-02")
    write_table(
        root / "sub-01/ses-2/sub-01_ses-2_scans.tsv", "filename", "anat/sub-01_ses-2_T1w.nii"
    )
    return root, true_masks


def test_a_mask_on_the_t2w_is_registered_to_the_t1w(run_bids, raw_study, results):
    root, true_masks = raw_study
    assert run_bids("--skip-unmasked", source=root).code == 0
    used_masks = {name: path for name, path in read_column(results, "mask_used").items() if path}
    assert list(used_masks) == ["sub-01_ses-1"]
    actual = read_voxels(results / used_masks["sub-01_ses-1"])
    assert compute_dice(actual, read_voxels(true_masks["sub-01_ses-1_T1w"])) > 0.85


def test_the_fmriprep_dataset_has_filled_scans_controls_and_one_roi(run_bids, raw_study, tmp_path):
    (root, true_masks), results, export = raw_study, tmp_path / "results", tmp_path / "export"
    before = read_tree(root)

    def run_export(*flags):
        return run_bids("--fmriprep", export, *flags, source=root, output_directory=results)

    run = run_export()
    assert run.code == 1 and "omits subjects with unfilled or failed scans: sub-02" in run.err
    assert not (export / "sub-02").exists()
    assert run_export("--skip-unmasked").code == 0 and read_tree(root) == before
    for name, true_mask in true_masks.items():
        (scan,) = export.rglob(f"{name}.nii*")
        is_changed = read_voxels(scan) != read_voxels(root / scan.relative_to(export))
        assert compute_dice(is_changed, read_voxels(true_mask)) > 0.85
    (roi,) = export.rglob("*_roi.nii.gz")
    assert roi == export / "sub-01/ses-1/anat/sub-01_ses-1_label-lesion_roi.nii.gz"
    assert compute_dice(read_voxels(roi), read_voxels(true_masks["sub-01_ses-1_T1w"])) > 0.85
    control = "sub-02/ses-1/anat/sub-02_ses-1_T1w.nii.gz"
    assert (export / control).samefile(root / control)
    assert not (export / control).readlink().is_absolute()
    assert_valid_dataset(results)
    assert_valid_dataset(export)
    run = run_export("--skip-unmasked", "--label", 7)
    assert "The earlier result was kept" in run.err and "failed scans: sub-01" in run.err
    assert not (export / "sub-01").exists()
