"""The scans and masks that speed.py times."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from catch_mri.core.volume import Volume
from catch_mri.io.brats import Case, find_cases
from catch_mri.io.images import read_volume

Pair = tuple[Path, Path]
TUMOUR_VOXELS = 120_000
FINE_SHAPE = np.array([340, 512, 512])


def write_pair(directory: Path, name: str, scan: Volume, mask: np.ndarray) -> Pair:
    pair = directory / f"{name}.nii.gz", directory / f"{name}-mask.nii.gz"
    for path, voxels in zip(pair, (np.int16(scan.voxels), np.uint8(mask)), strict=True):
        nib.save(nib.Nifti1Image(voxels, scan.affine), path)
    return pair


def find_tumour(data: Path) -> Case:
    """The glioma with the volume nearest to 120 ml."""

    def compute_excess(case: Case) -> int:
        return abs(np.count_nonzero(read_volume(case.require_file("seg")).voxels) - TUMOUR_VOXELS)

    return min(find_cases(data / "train/glioma"), key=compute_excess)


def write_inputs(data: Path, directory: Path) -> dict[str, Pair]:
    tumour = find_tumour(data)
    tumour_pair = tumour.require_file("t1n"), tumour.require_file("seg")
    glioma = read_volume(tumour_pair[0])
    hemisphere = glioma.voxels > 0
    hemisphere[round(ndimage.center_of_mass(hemisphere)[0]) :] = False

    case = find_cases(data / "bench/head")[1]
    head, mask = (read_volume(case.require_file(kind)) for kind in ("t1n", "mask"))
    zoom = FINE_SHAPE / head.voxels.shape
    fine_head, fine_mask = (ndimage.zoom(np.int16(v.voxels), zoom, order=0) for v in (head, mask))
    fine = Volume(fine_head, head.affine @ np.diag([*1 / zoom, 1]))

    specks, visit = data / "lesion/msljub-07", data / "visits/msljub-long-01"
    return {
        "120 ml tumour": tumour_pair,
        "Multiple sclerosis": (specks / "t1.nii.gz", specks / "mask.nii.gz"),
        "Hemisphere": write_pair(directory, "hemisphere", glioma, hemisphere),
        "Thick slices": (visit / "visit2-flair.nii.gz", visit / "visit2-flair-mask.nii.gz"),
        "0.5 mm head": write_pair(directory, "fine", fine, fine_mask),
    }


def write_cohort(directory: Path, pair: Pair, subject_count: int) -> Path:
    """Write a BIDS dataset of copies of `pair`, and return a `catch batch` table of its files."""
    rows = ["id,scan,mask"]
    for index in range(subject_count):
        subject = f"sub-{index:02d}"
        (directory / subject / "anat").mkdir(parents=True)
        names = [f"{subject}/anat/{subject}_{kind}.nii.gz" for kind in ("T1w", "label-lesion_roi")]
        for source, name in zip(pair, names, strict=True):
            shutil.copyfile(source, directory / name)
        rows.append(",".join([subject, *names]))
    (directory / "dataset_description.json").write_text('{"Name": "speed", "BIDSVersion": "1.10"}')
    (table := directory / "cases.csv").write_text("\n".join(rows))
    return table
