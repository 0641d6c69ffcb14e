"""Decision tables, the methods paragraph, sidecars and the citation file."""

import json
import re
from pathlib import Path

import pytest

from catch_mri import __version__
from catch_mri.core.errors import InputError
from catch_mri.qc.decisions import (
    Decision,
    find_decision,
    merge_decisions,
    read_decisions,
    serialize_decisions,
)
from catch_mri.qc.provenance import REFERENCE, build_sidecar, describe_methods, strip_directories
from catch_mri.qc.results import Checks

SETTINGS = {
    "version": "9.8.7",
    "weights": "sha256:0123abcd",
    "lesion": "mask > 0.5",
    "dilate": 2,
    "fill": "anatomy",
    "seed": 41,
    "donor": "a template",
    "registration": "rigid",
}
EARLY = Decision("accept", "", "f1", "2027-01-01T10:00:00.000Z")
LATE = Decision("reject", "seam", "f1", "2027-01-01T11:00:00.000Z")


def test_decisions_survive_a_round_trip(tmp_path):
    decisions = {"=a": Decision("reject", '-5 mm, "größer"; x', "f2", EARLY.time), "b": EARLY}
    (tmp_path / "table.csv").write_bytes(serialize_decisions(decisions))
    assert read_decisions(tmp_path / "table.csv") == decisions


def test_a_table_saved_by_a_spreadsheet_is_read(tmp_path):
    text = "Fingerprint;Case;Decision;Note;Rater\r\nf1;p1;Accept;größer;A\r\n;;;;\r\n"
    (tmp_path / "table.csv").write_bytes(text.encode("cp1252"))
    assert read_decisions(tmp_path / "table.csv") == {"p1": Decision("accept", "größer", "f1", "")}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("p1,maybe,f1,", "line 2: decision is 'maybe'"),
        ("p1,accept,,", "line 2: fingerprint is empty"),
        ("p1,accept,f1,Monday", "line 2: time is 'Monday'"),
    ],
)
def test_an_invalid_row_is_named(tmp_path, row, message):
    (tmp_path / "table.csv").write_text(f"case,decision,fingerprint,time\n{row}\n")
    with pytest.raises(InputError, match=message):
        read_decisions(tmp_path / "table.csv")


def test_the_latest_decision_wins_in_any_order_and_time_zone(tmp_path):
    assert merge_decisions({"a": LATE}, {"a": EARLY, "b": EARLY}) == {"a": LATE, "b": EARLY}
    rows = "a,reject,f1,2027-01-01T11:00Z\na,accept,f1,2027-01-01T12:00+02:00\n"
    (tmp_path / "table.csv").write_text(f"case,decision,fingerprint,time\n{rows}")
    assert read_decisions(tmp_path / "table.csv") == {"a": Decision("reject", "", "f1", LATE.time)}


def test_a_decision_expires_when_the_case_is_refilled():
    assert find_decision({"a": LATE}, "a", Checks(fingerprint="f1")) == LATE
    assert find_decision({"a": LATE}, "a", Checks(fingerprint="f2")) is None
    assert find_decision({"a": LATE}, "a", None) is None


def test_the_methods_paragraph_gives_every_setting():
    text = describe_methods([SETTINGS, SETTINGS])
    assert all(str(value) in text for value in SETTINGS.values())
    assert "dilate = 2" in text and text.count("catch 9.8.7") == 1


def test_mixed_settings_get_a_paragraph_each():
    mean = SETTINGS | {"fill": "mean"}
    first, second, reference = describe_methods([mean, SETTINGS, {}, SETTINGS]).split("\n\n")
    assert "2 of 3 scans" in first and "synthetic anatomy" in first
    assert "1 of 3 scans" in second and "conditional mean" in second
    assert reference.startswith("Albertsen")


def test_the_white_matter_fill_is_not_credited_to_the_network():
    paragraph = describe_methods([SETTINGS | {"fill": "white"}]).split("\n\n")[0]
    assert "white matter" in paragraph and "diffusion" not in paragraph
    assert SETTINGS["weights"] in paragraph  # the mean fill decides which voxels it spares


def test_a_guided_fill_is_credited_to_the_guide():
    paragraph = describe_methods([SETTINGS | {"guide": "a scan without the lesion"}])
    assert "own scan without the lesion" in paragraph


def test_a_sidecar_names_files_but_no_directory(tmp_path):
    scan = tmp_path / "Jane Roe" / "t1.nii.gz"
    warnings = [f"{scan} has 3 NaN voxels."]
    sidecar = build_sidecar("filled", SETTINGS, sources=[scan], checks=Checks(), warnings=warnings)
    assert sidecar["SourceFiles"] == ["t1.nii.gz"] and sidecar["InpaintingSettings"] == SETTINGS
    assert sidecar["InpaintingWarnings"] == ["t1.nii.gz has 3 NaN voxels."]
    assert not re.search(f"Roe|{tmp_path.name}", json.dumps(sidecar))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read /home/a/t1.nii: gone.", "Cannot read t1.nii: gone."),
        ("OSError('/mnt/x/y.nii')", "OSError('y.nii')"),
        (r"See C:\Users\a\t1.nii.", "See t1.nii."),
        ("/data/site one/out/deep/a.nii exists", "a.nii exists"),
        ("qform/sform, sub-01/anat/t1.nii and 1 / 2", "qform/sform, sub-01/anat/t1.nii and 1 / 2"),
    ],
)
def test_absolute_directories_are_stripped(text, expected):
    assert strip_directories(text, ["/data/site one/in/t1.nii", "/t1.nii"]) == expected


def test_the_citation_file_agrees_with_the_package():
    text = (Path(__file__).parents[1] / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\nversion: {__version__}\n" in text
    title = re.search(r'^ {4}title: "(.+)"$', text, re.MULTILINE)[1]
    assert title in REFERENCE and REFERENCE.removesuffix(".").rpartition(":")[2] in text
