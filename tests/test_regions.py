import csv
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from phantoms import SHAPE, make_brain, make_image, make_sphere, read_voxels, save_image
from scipy import ndimage
from test_manual import extract_code_blocks, extract_commands

from catch_mri.core.errors import InputError
from catch_mri.evaluation.label_names import read_label_names

# A lesion of four 8 µl voxels in a row; labels under it, across it, beside it and at its corner.
LESION, LABELS = np.zeros(SHAPE, bool), np.zeros(SHAPE, np.uint8)
LESION[10:14, 5, 5] = True
LABELS[10:12, 5, 5], LABELS[13:17, 5, 5], LABELS[9, 5, 5], LABELS[9, 6, 5] = 1, 2, 3, 4
PROBABILITIES = (LABELS / 5).astype(np.float32)
NAMES = {17: "Left Hippocampus", 53: "Right Hippocampus"}


@pytest.fixture
def files(tmp_path):
    return save_image(tmp_path / "labels.nii", LABELS, 2), save_image(tmp_path / "m.nii", LESION, 2)


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def test_regions_are_replaced_reduced_or_adjacent(catch, files, tmp_path):
    (lut := tmp_path / "lut.txt").write_text("#No. Name\n1 Left-Putamen 2 4 6 0\n\n2 =A1 0 0 0 0")
    report, marked = tmp_path / "report.csv", tmp_path / "marked.mgz"
    result = catch("regions", *files, "-l", lut, "-r", report, "-o", marked)
    header, *rows = csv.reader(report.read_text().splitlines())
    assert header == ["label", "name", "effect", "lesion_ml", "percent"]
    assert [row[:3] for row in rows] == [
        ["1", "Left-Putamen", "replaced"],
        ["2", "'=A1", "reduced"],
        ["3", "", "adjacent"],
    ]
    assert np.allclose(np.array(rows)[:, 3:].astype(float), [[0.016, 100], [0.008, 25], [0, 0]])
    assert np.array_equal(read_voxels(marked), np.where(LESION, 99, LABELS))
    assert "Left-Putamen" in result.out


def test_neurolits_flags_and_threshold_apply(catch, files, tmp_path):
    expected = catch("regions", *files).out
    save_image(files[1], LESION * np.linspace(0, 1, SHAPE[0])[:, None, None] ** 2, 2)
    flags = ("-i", files[0], "-m", files[1], "--output", tmp_path / "marked.nii")
    assert catch("regions", *flags).out == expected
    assert catch("regions", *flags, "--threshold", 2).code == 1
    assert catch("regions", *flags, "--threshold", 0, "--label", 1).code == 2


def test_the_flag_for_atypical_scans_is_accepted_but_not_offered(catch, files):
    assert catch("regions", *files, "--allow-atypical-scan").out == catch("regions", *files).out
    assert "atypical" not in catch("regions", "--help").out


def test_a_missing_file_is_never_no_overlap(catch, files, tmp_path):
    absent = tmp_path / "absent.mgz"
    for arguments in ((absent, files[1]), (*files, "--lut", absent)):
        result = catch("regions", *arguments)
        assert (result.code, result.out) == (1, "") and "absent.mgz" in result.err


@pytest.mark.parametrize("value", [0, 1000])
def test_the_lesion_takes_any_unused_label_or_zero(catch, files, tmp_path, value):
    flags = ("-o", marked := tmp_path / "marked.nii", "--lesion-label")
    assert "already uses 2" in catch("regions", *files, *flags, 2).err
    catch("regions", *files, *flags, value)
    assert np.array_equal(read_voxels(marked), np.where(LESION, value, LABELS.astype(int)))


@pytest.mark.parametrize("encoding", ["NaN background", "scaled integers"])
def test_labels_in_another_encoding_give_the_same_report(catch, files, tmp_path, encoding):
    expected = catch("regions", *files).out
    if encoding == "NaN background":
        image = make_image(np.where(LABELS, LABELS, np.nan), 2)
    else:
        image = make_image(LABELS.astype(float), 2)
        image.set_data_dtype(np.int16)
    save_image(files[0], image)
    assert catch("regions", *files, "-o", tmp_path / "marked.nii").out == expected
    marked = np.nan_to_num(read_voxels(tmp_path / "marked.nii"))
    assert np.array_equal(marked, np.where(LESION, 99, LABELS))


@pytest.mark.parametrize(("scale", "dtype"), [(1, np.float32), (1, np.int16), (2.3, np.float32)])
def test_a_probability_map_is_summed_and_zeroed(catch, files, tmp_path, scale, dtype):
    image = make_image(scale * PROBABILITIES, 2)
    image.set_data_dtype(dtype)
    arguments = (save_image(tmp_path / "gm.nii", image), files[1], "-o", tmp_path / "marked.nii")
    assert catch("regions", *arguments, "-r", tmp_path / "report.csv").code == 0
    (row,) = read_rows(tmp_path / "report.csv")
    assert (row["label"], row["name"], row["effect"]) == ("", "gm", "reduced")
    assert float(row["lesion_ml"]) == pytest.approx(scale * 0.008 * (0.2 + 0.2 + 0.4), rel=1e-3)
    assert float(row["percent"]) == pytest.approx(100 * 0.8 / 3.4, rel=1e-3)
    marked = read_voxels(tmp_path / "marked.nii")
    assert not marked[LESION].any()
    assert marked == pytest.approx(scale * PROBABILITIES * ~LESION, abs=1e-4)
    assert "must be 0" in catch("regions", *arguments, "--lesion-label", 99).err


@pytest.mark.parametrize(
    "voxels",
    [
        make_brain(),
        make_brain(noise=5).astype(np.int16),
        (255 * ndimage.gaussian_filter(make_sphere(radius=6) * 1.0, 2)).astype(np.uint8),
        ndimage.shift(make_sphere(radius=9) * 3.0, 0.5, order=1),
    ],
    ids=["scan", "integer scan", "probabilities in 0-255", "interpolated labels"],
)
def test_an_image_that_is_no_region_map_is_refused(catch, files, voxels):
    result = catch("regions", save_image(files[0], voxels, 2), files[1])
    assert result.code == 1 and "label map" in result.err


def test_swapped_arguments_and_a_brain_mask_are_refused(catch, files, tmp_path):
    assert "swapped" in catch("regions", *reversed(files)).err
    labels = save_image(tmp_path / "large.nii", LABELS, 4)
    brain = save_image(tmp_path / "brain.nii", make_brain() > 0, 4)
    assert "swapped" in catch("regions", labels, brain).err


def test_freesurfers_names_apply_only_to_its_own_maps(catch, files, tmp_path, monkeypatch):
    (tmp_path / "FreeSurferColorLUT.txt").write_text("2 Left-Cerebral-White-Matter 245 245 245 0")
    monkeypatch.setenv("FREESURFER_HOME", str(tmp_path))
    assert "White" not in catch("regions", *files).out
    for name, labels in (("a.mgz", LABELS), ("b.nii", np.where(LABELS == 1, 41, LABELS))):
        assert "White" in catch("regions", save_image(tmp_path / name, labels, 2), files[1]).out


@pytest.mark.parametrize(
    "text",
    [
        "17 Left Hippocampus\n53 Right Hippocampus\n",
        "# No. Name R G B A\n17 Left Hippocampus 220 216 20 0 # new\n53 Right Hippocampus 1 2 3 0",
        '# IDX\n 17 220 216 20 1 1 1 "Left Hippocampus"\n53 1 2 3 1 1 1 "Right Hippocampus"',
        "17 0.86 0.85 0.08 Left Hippocampus\r\n53 0 0 1 Right Hippocampus\r\n",
        "index\tcolor\tname\n17\t#dcd814\tLeft Hippocampus\n53\t#000000\tRight Hippocampus",
        "abbreviation\tname\tindex\nLH\tLeft Hippocampus\t17\nRH\tRight Hippocampus\t53",
        "index color name\n17 #dcd814 Left Hippocampus\n53 #000000 Right Hippocampus",
        "\ufeffLabel;Region\r\n17;Left Hippocampus\r\n53;Right Hippocampus\r\n;\r\n",
        '"17","Left Hippocampus"\n53,Right Hippocampus',
        "17 Left Hippocampus 4101\n53 Right Hippocampus 4102",
    ],
)
def test_lookup_tables_of_other_tools_give_the_same_names(tmp_path, text):
    (tmp_path / "lut.txt").write_bytes(text.encode())
    assert read_label_names(tmp_path / "lut.txt") == NAMES


@pytest.mark.parametrize("colour", ["", " 220 216 20 0"])
def test_a_name_may_end_in_a_number(tmp_path, colour):
    (tmp_path / "lut.txt").write_text(f"1 Area 44{colour}\n2 Area 45{colour}")
    assert read_label_names(tmp_path / "lut.txt") == {1: "Area 44", 2: "Area 45"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("17 220 216 20", "not a lookup table"),
        ("index,name\nx,Putamen", "line 2: the index 'x'"),
        ("index,name\n1,Putamen\n1,Pallidum", "line 3: label 1"),
    ],
)
def test_an_invalid_lookup_table_is_refused(tmp_path, text, message):
    (tmp_path / "lut.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_label_names(tmp_path / "lut.txt")


def test_a_cohort_gets_one_table_with_every_case(catch, files, tmp_path):
    save_image(tmp_path / "gm.nii", PROBABILITIES, 2)
    save_image(tmp_path / "empty.nii", LESION & False, 2)
    (table := tmp_path / "cases.csv").write_text(
        "case,labels,mask\na,labels.nii,m.nii\na,gm.nii,m.nii\n"
        "b,absent.nii,m.nii\nc,labels.nii,empty.nii\n"
    )
    flags = ("-r", tmp_path / "all.csv", "-o", tmp_path / "out", "--lesion-label", 0)
    result = catch("regions", "--table", table, *flags)
    assert result.code == 1 and "1 of 4 maps failed" in result.err
    rows = read_rows(tmp_path / "all.csv")
    assert [(row["case"], row["effect"]) for row in rows] == [
        *(("a", effect) for effect in ("replaced", "reduced", "adjacent", "none", "reduced")),
        ("b", "failed"),
        *[("c", "none")] * 4,
    ]
    remaining = [float(row["remaining_ml"]) / 0.008 for row in rows if not row["error"]]
    assert remaining == pytest.approx([0, 3, 1, 1, 2.6, 2, 4, 1, 1])
    assert "absent.nii" in rows[5]["error"] and str(tmp_path) not in rows[5]["error"]
    assert np.array_equal(read_voxels(tmp_path / "out/a/labels.nii"), LABELS * ~LESION)


def test_a_summary_supplies_the_mask_as_used(catch, files, tmp_path):
    for case in "ab":
        save_image(tmp_path / case / "aseg.nii", LABELS, 2)
    (table := tmp_path / "catch-summary.csv").write_text(
        "case,verdict,mask,mask_used\na,ok,given.nii,m.nii\nb,ok,m.nii,\n"
    )
    flags = ("-i", tmp_path / "{case}" / "aseg.nii", "-r", tmp_path / "all.csv")
    assert "--output-mask" in catch("regions", "--table", table, *flags).err
    effects = [row["effect"] for row in read_rows(tmp_path / "all.csv")]
    assert effects == ["replaced", "reduced", "adjacent", "none", "failed"]


@pytest.mark.parametrize(
    ("rows", "report", "message"),
    [
        ("../a,labels.nii,m.nii", "all.csv", "line 2: the case id"),
        ("a,labels.nii,m.nii\na,labels.nii,n.nii", "all.csv", "line 3: case a is listed twice"),
        ("a,labels.nii,m.nii", "cases.csv", "would replace the input"),
    ],
)
def test_an_invalid_cohort_is_refused_before_writing(catch, files, tmp_path, rows, report, message):
    (table := tmp_path / "cases.csv").write_text(f"case,labels,mask\n{rows}")
    result = catch("regions", "--table", table, "-r", tmp_path / report, "-o", tmp_path / "out")
    assert message in result.err and not (tmp_path / "out").exists()


def test_the_manuals_commands_run(catch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("maps.csv").write_text(extract_code_blocks("regions", "csv")[0])
    for directory in ("", "subjects/p01", "subjects/p02"):
        for name in ("aparc+aseg.mgz", "mri/aseg.mgz"):
            save_image(Path(directory, name), LABELS)
        save_image(Path(directory, "grey-matter.nii.gz"), PROBABILITIES)
    for name in ("lesion", "masks/p01", "masks/p02"):
        save_image(Path(f"{name}.nii.gz"), LESION)
    assert [catch(*command).code for command in extract_commands("regions")] == [0] * 4


def test_freesurfers_own_labels_with_a_mask_on_another_grid(catch, real_data, tmp_path):
    labels = next((real_data / "labels").glob("*aparc+aseg.mgz"))
    loaded = nib.load(labels)
    putamen = nib.Nifti1Image((np.asarray(loaded.dataobj) == 12).astype(np.uint8), loaded.affine)
    mask = save_image(tmp_path / "mask.nii", nib.as_closest_canonical(putamen))
    lines = catch("regions", labels, mask).out.splitlines()[1:]
    effects = dict(line.split()[:2] for line in lines)
    assert effects.pop("12") == "replaced" and "13" in effects  # the pallidum is adjacent
    assert set(effects.values()) == {"adjacent"}
    assert "swapped" in catch("regions", mask, labels).err
