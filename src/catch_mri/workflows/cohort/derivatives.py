"""Name and describe results as a BIDS derivative dataset."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import numpy as np

from catch_mri.core.errors import InputError, OutputError
from catch_mri.core.version import __version__
from catch_mri.core.volume import compute_voxel_volume_ml
from catch_mri.io.files import FileContents, translate_read_errors, write_files
from catch_mri.io.json_files import read_json, serialize_json, write_json
from catch_mri.masks.bank import MAX_BRAIN_VOLUME_ML
from catch_mri.workflows.cohort.bids_files import BidsFile, iterate_images
from catch_mri.workflows.cohort.ownership import has_same_scan_content
from catch_mri.workflows.cohort.paths import to_portable_path
from catch_mri.workflows.cohort.resume_cache import ResumeCache
from catch_mri.workflows.jobs import Writer
from catch_mri.workflows.result import ScanResult
from catch_mri.workflows.sidecars import ImageKind, describe_result
from catch_mri.workflows.writers import serialize_filled_scan, serialize_used_mask

DESCRIPTION_FILE = "dataset_description.json"
PIPELINE_NAME = "catch"
BIDS_VERSION = "1.10.0"
GENERATED_BY = {
    "Name": PIPELINE_NAME,
    "Version": __version__,
    "Description": "Lesions were replaced with synthetic tissue.",
}
IGNORED_PATTERNS = ("catch-*", "catch-qc/", "*.stale")
README = """Anatomical scans whose lesions were replaced with synthetic tissue by catch.

Inside each desc-inpainted mask the scan is an estimate, meant for research pipelines and not for
diagnosis. Outside it, every voxel is the source's. The sidecars give sources and settings.
"""


@dataclass(frozen=True)
class Derivatives:
    dataset: Path
    output_directory: Path
    mask_directory: Path | None = None  # the only directory to take masks from

    def check_directories(self) -> None:
        for directory in filter(None, (self.dataset, self.mask_directory)):
            if not directory.is_dir():
                raise InputError(f"{directory} is not a directory.")
        check_dataset_directory(self.output_directory, self.dataset, "derivative")
        if not self._has_same_source():
            raise OutputError(
                f"{self.output_directory} contains the results of another dataset "
                f"({self._recorded_links['source']}). Use one output directory for each dataset."
            )

    def _has_same_source(self) -> bool:
        """Whether the recorded source is this dataset, or was moved or copied to it."""
        link = self._recorded_links.get("source")
        linked = resolve_link(link, self.output_directory) if link else self.dataset.resolve()
        if linked == self.dataset.resolve():
            return True
        cache = ResumeCache(self.output_directory)
        entries = {e.outcome.name: e for e in cache.iterate_entries() if cache.has_result(e)}
        for scan in iterate_images(self.dataset) if entries else ():
            if scan.is_scan and (entry := entries.get(scan.case_name)):
                with suppress(InputError):
                    is_same_location = entry.scan_location == cache.hash_location(scan.path)
                    if is_same_location or has_same_scan_content(entry, scan.path):
                        return True
        return not entries and not linked.exists()

    def write_description(self) -> None:
        """Fields and patterns that the user added are kept."""
        directory = self.output_directory
        with ResumeCache(directory).acquire_lock(DESCRIPTION_FILE):
            recorded = read_description(directory)
            links = {
                name: build_link(resolve_link(link, directory), directory)
                if link.startswith("file:")
                else link
                for name, link in recorded.get("DatasetLinks", {}).items()
            } | {name: build_link(root, directory) for name, root in self._linked_roots.items()}
            description = (
                {"Name": "Lesion-filled anatomical scans"}
                | recorded
                | {
                    "BIDSVersion": BIDS_VERSION,
                    "DatasetType": "derivative",
                    "GeneratedBy": [GENERATED_BY],
                    "SourceDatasets": [{"URL": link} for link in links.values()],
                    "DatasetLinks": links,
                }
            )
            write_json(directory / DESCRIPTION_FILE, description)  # first: it claims the directory
            write_bidsignore(directory, IGNORED_PATTERNS, directory)
            if not (directory / "README").exists():
                write_files({directory / "README": README.encode()})

    def plan_outputs(self, scan: BidsFile, sources: Sequence[Path]) -> dict[Path, Writer]:
        entities = scan.entities
        levels = (f"{key}-{entities[key]}" for key in ("sub", "ses") if key in entities)
        directory = self.output_directory.joinpath(*levels, "anat")
        stem = "_".join(f"{key}-{value}" for key, value in entities.items() if key != "desc")
        description = f"{entities['desc']}Inpainted" if "desc" in entities else "inpainted"
        contrast = "" if scan.suffix == "T1w" else scan.suffix
        image = f"{stem}_desc-{description}_{scan.suffix}"
        mask = f"{stem}_label-lesion_desc-{description}{contrast}_mask"
        fields: dict[str, Any] = {
            "Sources": [self._build_uri(path) for path in dict.fromkeys([scan.path, *sources])],
            "SpatialReference": self._build_uri(scan.path),
        }
        if "res" in entities:
            fields["Resolution"] = "That of the source scan."
        return {
            directory / f"{image}.nii.gz": serialize_filled_scan,
            directory / f"{image}.json": partial(_serialize_sidecar, "filled", fields),
            directory / f"{mask}.nii.gz": serialize_used_mask,
            directory / f"{mask}.json": partial(_serialize_sidecar, "mask", fields),
        }

    @cached_property
    def _recorded_links(self) -> dict[str, str]:
        return read_description(self.output_directory).get("DatasetLinks", {})

    @cached_property
    def _linked_roots(self) -> dict[str, Path]:
        """A second masks directory gets its own name, so that earlier sidecars stay true."""
        if self.mask_directory is None:
            return {"source": self.dataset}
        link = build_link(self.mask_directory, self.output_directory)
        name = "masks"
        if self._recorded_links.get(name, link) not in (
            link,
            self.mask_directory.resolve().as_uri(),
        ):
            name += hashlib.sha256(link.encode()).hexdigest()[:8]
        return {name: self.mask_directory, "source": self.dataset}

    def _build_uri(self, path: Path) -> str:
        roots = self._linked_roots
        name = next(name for name, root in roots.items() if path.is_relative_to(root))
        return f"bids:{name}:{path.relative_to(roots[name]).as_posix()}"


def check_dataset_directory(directory: Path, source: Path, dataset_type: str) -> None:
    """Refuse to write into the source dataset, or into one that catch did not create."""
    resolved, root = directory.resolve(), source.resolve()
    is_inside = resolved.is_relative_to(root) and root / "derivatives" not in resolved.parents
    is_taken = any(
        (directory / name).exists() for name in (DESCRIPTION_FILE, "README", ".bidsignore")
    )
    is_reusable = (
        is_catch_derivative(directory)
        and read_description(directory).get("DatasetType") == dataset_type
    )
    if is_inside or (is_taken and not is_reusable):
        raise OutputError(
            f"{directory} belongs to another dataset. "
            f"Choose a new directory, for example in {source / 'derivatives'}."
        )


def read_description(root: Path) -> dict[str, Any]:
    path = root / DESCRIPTION_FILE
    return read_json(path, dict) if path.exists() else {}


def is_catch_derivative(root: Path) -> bool:
    with suppress(InputError, LookupError, TypeError):
        return bool(read_description(root)["GeneratedBy"][0]["Name"] == PIPELINE_NAME)
    return False


def write_bidsignore(directory: Path, patterns: Iterable[str], inherit_from: Path) -> None:
    inherited = inherit_from / ".bidsignore"
    with translate_read_errors(inherited):
        lines = inherited.read_bytes().splitlines() if inherited.exists() else []
    unique_lines = dict.fromkeys([*lines, *(pattern.encode() for pattern in patterns)])
    write_files({directory / ".bidsignore": b"\n".join(unique_lines) + b"\n"})


def build_link(root: Path, directory: Path) -> str:
    """A URI reference without a scheme, which BIDS resolves relative to `directory`."""
    return quote(to_portable_path(root, directory, root))


def resolve_link(link: str, directory: Path) -> Path:
    return (directory / unquote(urlsplit(link).path)).resolve()


def _serialize_sidecar(
    kind: ImageKind, fields: dict[str, Any], result: ScanResult, path: Path
) -> FileContents:
    if kind == "filled":
        fields = fields | {"SkullStripped": _is_skull_stripped(result)}
    fields = fields | {"FileName": f"{path.stem}.nii.gz"}
    return {path: serialize_json(describe_result(result, kind) | fields)}


def _is_skull_stripped(result: ScanResult) -> bool:
    """Whether all but a brain's volume is set to one constant.

    A foreground threshold cannot tell: a head in thick slices has as little foreground as a brain.
    """
    volume = result.subject.volume
    sample = np.nan_to_num(volume.voxels[::2, ::2, ::2])
    voxel_count = 8 * np.count_nonzero(sample != sample[0, 0, 0])
    return bool(voxel_count * compute_voxel_volume_ml(volume.affine) < MAX_BRAIN_VOLUME_ML)
