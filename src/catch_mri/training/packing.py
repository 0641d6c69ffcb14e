"""A subject's scans, conformed and quantised for the crop sampler, and their compact file."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import msgspec
import numpy as np
import torch
from nibabel.affines import from_matvec
from numpy.typing import NDArray
from scipy import ndimage

from catch_mri.core.config import Encoding, ModelConfig
from catch_mri.core.errors import InputError
from catch_mri.core.progress import track_progress
from catch_mri.core.volume import Mask, Volume, compute_bounding_box
from catch_mri.imaging.conform import conform_volume
from catch_mri.imaging.filters import average_pool
from catch_mri.imaging.geometry import to_ras
from catch_mri.imaging.symmetry import fit_mirror
from catch_mri.io.brats import Case, read_mask, read_on_grid
from catch_mri.io.files import write_atomically
from catch_mri.io.images import read_volume
from catch_mri.masks.bank import LABEL_TOLERANCE, MAX_BRAIN_VOLUME_ML
from catch_mri.masks.case_masks import has_masks

PACKED_SUFFIX = ".catch.npz"
CONTRASTS = ("t1n", "t2w", "t2f", "t1c")
LEVELS_PER_UNIT = 100
LESION_MARGIN = 4  # voxels around a real lesion that are hidden and never supervised
SITE_COUNT = 2048


class PackedHeader(msgspec.Struct, frozen=True):
    id: str
    group: str  # the name of the directory that holds the case
    stripped: bool
    spacing: float | None
    encoding: Encoding
    reflection: list[list[float]]  # a voxel to its contralateral voxel
    centroid: list[float]


@dataclass(frozen=True, slots=True)
class PackedSubject:
    header: PackedHeader
    scans: dict[str, NDArray[np.uint8]]  # by contrast, T1 first; 0 is a stripped background
    lesion: Mask
    hidden: Mask  # the lesion with its margin, and voxels that are not finite
    sites: NDArray[np.float32]  # (SITE_COUNT, 4): points of healthy brain, and their depths


def pack_subject(case: Case, config: ModelConfig) -> PackedSubject:
    t1 = read_volume(case.require_file("t1n"))
    native_lesion = np.zeros(t1.voxels.shape, bool, order="F")
    if path := case.find_file("seg"):
        native_lesion |= read_on_grid(path, t1) > LABEL_TOLERANCE
    if has_masks(case):
        native_lesion |= read_mask(case, "mask-unhealthy", t1)
    cpu = torch.device("cpu")
    conformed = conform_volume(t1, native_lesion, config, cpu)
    units = {"t1n": conformed.voided}
    unknown = conformed.unknown
    for contrast in CONTRASTS[1:]:
        if path := case.find_file(contrast):
            other = conform_volume(
                Volume(read_on_grid(path, t1), t1.affine), native_lesion, config, cpu
            )
            units[contrast], unknown = other.voided, unknown | other.unknown

    def resample(mask: Mask) -> torch.Tensor:
        return conformed.grid.resample(to_ras(mask, t1.affine))

    # Any overlap counts, so that resampling loses no small lesion.
    lesion = (resample(native_lesion) > 0).numpy()
    hidden = unknown.numpy() | _add_margin(lesion)
    tissue = (conformed.voided > 0.1) | conformed.unknown
    if case.find_file("brain"):
        brain = resample(read_mask(case, "brain", t1)) > 0.5
    elif tissue.sum() * (config.geometry.spacing or 1) ** 3 > 1000 * MAX_BRAIN_VOLUME_ML:
        raise InputError(f"Case {case.id} is a whole head. Add its mask {case.id}-brain.nii.gz.")
    else:
        brain = tissue
    stripped = bool(tissue.sum() < 1.3 * brain.sum())

    box = compute_bounding_box(((conformed.voided > 0.05) | conformed.unknown).numpy(), margin=2)
    origin = np.array([side.start for side in box])
    shift = from_matvec(np.eye(3), origin)
    mirror = fit_mirror(conformed.voided, conformed.unknown)
    header = PackedHeader(
        id=case.id,
        group=case.directory.parent.name,
        stripped=stripped,
        spacing=config.geometry.spacing,
        encoding=config.encoding,
        reflection=(np.linalg.inv(shift) @ mirror.reflection @ shift).tolist(),
        centroid=(mirror.centre - origin).tolist(),
    )
    scans = {name: _quantise(unit[box].numpy(), stripped) for name, unit in units.items()}
    sites = _sample_sites(case, brain[box], torch.from_numpy(lesion[box]))
    return PackedSubject(header, scans, lesion[box].copy(), hidden[box].copy(), sites)


def pack_cases(cases: Sequence[Case], config: ModelConfig, output_directory: Path) -> None:
    for case in track_progress(cases, "Packing"):
        write_packed(load_subject(case, config), get_packed_path(Case(case.id, output_directory)))


def load_subject(case: Case, config: ModelConfig) -> PackedSubject:
    path = get_packed_path(case)
    return read_packed(path, config) if path.exists() else pack_subject(case, config)


def get_packed_path(case: Case) -> Path:
    return case.directory / f"{case.id}{PACKED_SUFFIX}"


def _add_margin(lesion: Mask) -> Mask:
    dilated = lesion.copy()
    if lesion.any():
        box = compute_bounding_box(lesion, LESION_MARGIN)
        dilated[box] = ndimage.binary_dilation(lesion[box], iterations=LESION_MARGIN)
    return dilated


def _quantise(unit: NDArray[np.float32], stripped: bool) -> NDArray[np.uint8]:
    levels = np.round(unit * LEVELS_PER_UNIT).astype(np.uint8)
    # The sampler adds its own background noise to a head, and stored noise would not compress.
    return np.maximum(levels, unit > 0.002) if stripped else levels * (levels > 3)


def _sample_sites(case: Case, brain: torch.Tensor, lesion: torch.Tensor) -> NDArray[np.float32]:
    coarse_brain, coarse_lesion = (
        average_pool(average_pool(mask.float())).numpy() for mask in (brain, lesion)
    )
    inside = ndimage.binary_fill_holes(coarse_brain > 0.3)
    healthy = inside & (coarse_lesion < 0.5)
    if not healthy.any():
        raise InputError(f"Case {case.id} has no healthy brain outside its lesion mask.")
    depths = 4 * ndimage.distance_transform_edt(inside) - 2
    sites = np.column_stack([4 * np.argwhere(healthy) + 1.5, depths[healthy]])
    return np.random.default_rng(0).choice(sites, SITE_COUNT).astype(np.float32)


def write_packed(subject: PackedSubject, path: Path) -> None:
    arrays: dict[str, NDArray] = {
        "header": np.frombuffer(msgspec.json.encode(subject.header), np.uint8),
        "sites": subject.sites,
        "lesion": subject.lesion,
        "hidden": subject.hidden,
    }
    for contrast, voxels in subject.scans.items():
        for axis in (1, 2):
            voxels = np.diff(voxels, axis=axis, prepend=np.uint8(0))
        # Differences have no repeats but runs of 0, so run-length deflate is smaller and faster.
        encoder = zlib.compressobj(strategy=zlib.Z_RLE)
        content = encoder.compress(voxels.tobytes()) + encoder.flush()
        arrays[contrast] = np.frombuffer(content, np.uint8)
    with write_atomically(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_packed(path: Path, config: ModelConfig) -> PackedSubject:
    try:
        with np.load(path) as arrays:
            header = msgspec.json.decode(arrays["header"].tobytes(), type=PackedHeader)
            lesion, scans = arrays["lesion"], {}
            for contrast in (name for name in CONTRASTS if name in arrays):
                content = zlib.decompress(arrays[contrast].tobytes())
                differences = np.frombuffer(content, np.uint8).reshape(lesion.shape)
                scans[contrast] = differences.cumsum(1, np.uint8).cumsum(2, np.uint8)
            subject = PackedSubject(header, scans, lesion, arrays["hidden"], arrays["sites"])
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or was not written by `catch pack`.") from error
    if (header.spacing, header.encoding) != (config.geometry.spacing, config.encoding):
        raise InputError(
            f"{path} was packed for another `model.geometry.spacing` or `model.encoding`. "
            "Run `catch pack` with this run's preset."
        )
    return subject
