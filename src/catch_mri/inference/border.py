"""The voxels that touch a mask are often partly lesion, which lowers their contrast.

A fill that continued that contrast inward would lack CSF in its sulci.
"""

import numpy as np
import torch
from scipy import ndimage

from catch_mri.core.volume import Mask, Voxels, compute_bounding_box
from catch_mri.imaging.conform import Conformed
from catch_mri.imaging.filters import find_halo

BLENDED_VARIANCE_RATIO = 0.89  # 0.92 to 1.04 around healthy tissue, about 0.75 around a tumour
RATIO_SLACK = 3.0  # over the square root of the number of voxel faces
MIN_FACE_COUNT = 4000  # about 12 ml; around a tenth of smaller masks, healthy tissue passes too


def hide_blended_borders(scan: Conformed) -> None:
    """Hide in `scan` one voxel around each component that `find_blended_components` finds."""
    if not scan.unknown.any():
        return
    box = compute_bounding_box(scan.unknown.cpu().numpy(), margin=2)
    voided, unknown = scan.voided[box], scan.unknown[box]
    blended = find_blended_components(voided.cpu().numpy(), unknown.cpu().numpy())
    if not blended.any():
        return
    border = find_halo(voided, unknown, torch.from_numpy(blended).to(voided.device), radius=1)
    scan.voided[box], scan.unknown[box] = voided * ~border, unknown | border


def find_blended_components(voided: Voxels, unknown: Mask) -> Mask:
    """The components of `unknown` whose neighbours vary less than the voxels one step farther."""
    labels, count = ndimage.label(unknown, np.ones((3, 3, 3)))
    arrays: list[np.ndarray] = [voided, unknown, (voided > 0) & ~unknown, labels]
    faces = []
    for axis in range(3):
        for direction in (1, -1):
            values, masked, known, label = (a.swapaxes(0, axis)[::direction] for a in arrays)
            index = np.nonzero(masked[:-2] & known[1:-1] & known[2:])
            faces.append([label[index], values[1:][index], values[2:][index]])
    owners, *shells = map(np.concatenate, zip(*faces, strict=True))
    face_counts = np.bincount(owners, minlength=count + 1).clip(min=1)
    inner, outer = (
        np.bincount(owners, shell**2, count + 1)
        - np.bincount(owners, shell, count + 1) ** 2 / face_counts
        for shell in shells
    )
    limit = BLENDED_VARIANCE_RATIO - RATIO_SLACK / np.sqrt(face_counts)
    return ((face_counts >= MIN_FACE_COUNT) & (inner < limit * outer))[labels]
