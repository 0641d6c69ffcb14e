"""The benchmarks' baseline fills, which need no training, and their held-out scans."""

from pathlib import Path
from typing import Any

import ants
import nibabel as nib
import numpy as np
import torch

import catch_mri
from catch_mri.core.config import load_config
from catch_mri.core.volume import Mask, Volume, Voxels, composite_volumes, compute_bounding_box
from catch_mri.imaging.conform import conform_volume
from catch_mri.imaging.filters import build_affine_grid, interpolate_holes, sample_trilinear
from catch_mri.imaging.geometry import Window, to_ras
from catch_mri.imaging.symmetry import fit_mirror

CPU = torch.device("cpu")


def fill_smoothly(scan: Volume, mask: Mask) -> Voxels:
    """Interpolate from the boundary of `mask` by push-pull, on the scan's own grid."""
    voided = torch.from_numpy(np.where(mask, np.float32(0), scan.voxels))
    return interpolate_holes(voided, torch.from_numpy(~mask)).numpy()


def fill_from_mirror(scan: Volume, mask: Mask) -> Voxels:
    """Copy the contralateral side, and interpolate its difference at the boundary inward."""
    conformed = conform_volume(scan, mask, load_config("fast").model, CPU)
    mirror_points = build_affine_grid(
        fit_mirror(conformed.voided, conformed.unknown).reflection, conformed.grid.shape, CPU
    )
    mirrored = sample_trilinear(
        interpolate_holes(conformed.voided, ~conformed.unknown)[None], mirror_points
    )[0]
    normalised = (
        mirrored + interpolate_holes(conformed.voided - mirrored, ~conformed.unknown)
    ).clamp(min=0)
    box, filled = compute_bounding_box(to_ras(mask, scan.affine)), scan.voxels.copy()
    patch = conformed.grid.restore(normalised, Window((0, 0, 0), conformed.grid.shape), box)
    to_ras(filled, scan.affine)[box] = conformed.scale.from_unit(patch)
    return composite_volumes(scan.voxels, filled, mask)


def apply_method(
    method: str, scan: Volume, mask: Mask, weights: Path | None, **options: Any
) -> Voxels:
    """Fill `mask` with a baseline, or else with `catch_mri.inpaint(fill=method)`."""
    match method:
        case "unfilled":
            return scan.voxels
        case "mirror":
            return fill_from_mirror(scan, mask)
        case "LesionFilling":
            # It reads only adjacent voxels, but filters the whole image once for each lesion.
            box, filled = compute_bounding_box(mask, margin=3), scan.voxels.copy()
            filled[box] = ants.fill_lesions(scan.voxels[box], scan.affine, mask[box])
            return filled
    images = (nib.Nifti1Image(array, scan.affine) for array in (scan.voxels, np.uint8(mask)))
    filled_image = catch_mri.inpaint(*images, fill=method, weights=weights, **options)
    return filled_image.get_fdata(dtype=np.float32)


def list_held_out_healthy_scans(data_directory: Path) -> list[Path]:
    held_out = load_config("fast").training.hold_out
    paths = sorted(data_directory.glob("train/healthy/*/*-t1n.nii.gz"))
    return [path for path in paths if path.parent.name in held_out]
