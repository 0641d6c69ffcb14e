"""A scan and its lesion, read and checked against each other."""

from dataclasses import dataclass

import numpy as np
from nibabel.orientations import aff2axcodes

from catch_mri.core.errors import ConfigError
from catch_mri.core.options import MaskOptions
from catch_mri.core.volume import Mask, Volume, Voxels, compute_voxel_volume_ml
from catch_mri.inputs import validation
from catch_mri.inputs.lesion import Lesion, rasterize_lesion
from catch_mri.inputs.morphology import dilate_mask
from catch_mri.io.grids import is_same_grid
from catch_mri.io.headers import read_overruled_qform
from catch_mri.io.images import Image, ImageSource, read_image


@dataclass(frozen=True, slots=True)
class Subject:
    scan: Image
    lesion: Lesion
    volume: Volume  # the scan's values as float32
    drawn_mask: Mask  # the lesion on the scan's grid, before dilation
    mask: Mask  # the mask as used
    warnings: tuple[str, ...]

    @property
    def given_volume_ml(self) -> float:
        return self._compute_volume_ml(self.drawn_mask)

    @property
    def volume_ml(self) -> float:
        return self._compute_volume_ml(self.mask)

    def _compute_volume_ml(self, mask: Mask) -> float:
        return int(np.count_nonzero(mask)) * compute_voxel_volume_ml(self.scan.affine)


def read_scan(source: ImageSource, options: MaskOptions) -> Image:
    scan = read_image(source, "the scan")
    if not options.allow_atypical_scan:
        validation.check_scan(scan)
    return scan


def build_subject(scan: Image, lesion: Lesion, options: MaskOptions) -> Subject:
    """Put a lesion, which is in the world space of `scan`, on its grid and dilate it."""
    drawn_mask, grid_warnings = rasterize_lesion(lesion, scan)
    mask = dilate_mask(drawn_mask, scan.affine, options)
    warnings = [*lesion.warnings, *grid_warnings]
    if mask.any():
        validation.check_coverage(scan, lesion.name, mask)
    else:
        warnings.append(f"There is nothing to fill, so the result is a copy of {scan.name}.")
    warnings += _list_header_warnings(scan)
    volume = scan.to_volume()
    is_finite = np.isfinite(volume.voxels)
    if not is_finite.all() and (count := np.count_nonzero(~is_finite & ~mask)):
        warnings.append(f"{scan.name} has {count:,} NaN or infinite voxels; they were kept.")
    return Subject(scan, lesion, volume, drawn_mask, mask, tuple(warnings))


def _list_header_warnings(scan: Image) -> list[str]:
    if not scan.has_orientation:
        axes = ", ".join(aff2axcodes(scan.affine))
        return [f"{scan.name} states no orientation; its axes were taken as {axes}."]
    qform = read_overruled_qform(scan.original.header)
    if qform and not is_same_grid(scan.shape, qform.affine, scan.shape, scan.affine):
        return [
            f"The qform and sform of {scan.name} differ; the sform was used for its orientation. "
            "The result keeps both."
        ]
    return []


def build_uncertainty_image(scan: Image, uncertainty: Voxels | None) -> Image:
    if uncertainty is None:
        raise ConfigError("These weights give an uncertainty only from two or more --samples.")
    return scan.with_values(uncertainty)
