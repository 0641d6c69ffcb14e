"""One entry for each case, in the hidden directory `.catch` beside the results.

Each entry is its own file, so that concurrent processes share the cache and a kill loses nothing.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from catch_mri.core.errors import InputError, OutputError
from catch_mri.io.files import compute_sha256
from catch_mri.io.images import strip_extension
from catch_mri.io.json_files import write_json
from catch_mri.qc.provenance import strip_directories
from catch_mri.workflows.cohort.outcome import Outcome
from catch_mri.workflows.cohort.paths import resolve_location, to_portable_path

CACHE_DIRECTORY = ".catch"
FORMAT = 2


@dataclass(frozen=True, slots=True)
class CacheEntry:
    outcome: Outcome
    inputs: list[str] = field(default_factory=list)  # "<file name> <SHA-256>"
    outputs: dict[str, str] = field(default_factory=dict)  # SHA-256 by relative path
    scan_location: str = ""  # see ResumeCache.hash_location
    source_location: str = ""  # of the table or dataset that listed the case
    format: int = FORMAT


class ResumeCache:
    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.directory = output_directory / CACHE_DIRECTORY

    def read_entry(self, name: str) -> CacheEntry | None:
        return self._load_entry(self._get_path(name, ".json"))

    def iterate_entries(self) -> Iterator[CacheEntry]:
        yield from filter(None, map(self._load_entry, self.directory.glob("*.json")))

    def write_entry(self, entry: CacheEntry) -> None:
        write_json(self._get_path(entry.outcome.name, ".json"), entry)

    def remove_entry(self, name: str) -> None:
        self._get_path(name, ".json").unlink(missing_ok=True)

    def get_thumbnail_path(self, name: str) -> Path:
        """Format 1 stored a JPEG of each case. It is shown until the case is refilled."""
        return self._get_path(name, ".jpg")

    @contextmanager
    def acquire_lock(self, name: str) -> Iterator[None]:
        """Exclude other processes. Names share 256 lock files, so locks must not be nested."""
        path = self.directory / "locks" / _hash_text(name)[:2]
        lock = FileLock(path)
        try:
            lock.acquire()
        except OSError as error:
            raise OutputError(f"Cannot lock {path}: {error.strerror or error}.") from error
        try:
            yield
        finally:
            lock.release()

    def hash_location(self, path: Path) -> str:
        """Identifies a path without disclosing it, and survives a move of the whole project."""
        stem = resolve_location(path).parent / strip_extension(path)
        return _hash_text(os.path.relpath(stem, self.output_directory.resolve()))

    def get_relative_path(self, path: Path) -> str:
        return path.relative_to(self.output_directory).as_posix()

    def hash_outputs(self, paths: Iterable[Path]) -> dict[str, str]:
        return {self.get_relative_path(path): compute_sha256(path) for path in paths}

    def has_result(self, entry: CacheEntry) -> bool:
        output = entry.outcome.output
        return bool(output) and os.path.lexists(self.output_directory / output)

    def has_outputs(self, entry: CacheEntry, paths: Iterable[Path]) -> bool:
        """Whether all of `paths` are unmodified outputs of `entry`."""
        with suppress(InputError):
            return self.hash_outputs(paths).items() <= entry.outputs.items()
        return False

    def mark_stale(
        self, entry: CacheEntry, real_inputs: Set[str], keep: Iterable[Path] = ()
    ) -> None:
        """Rename the entry's outputs, so that no pipeline reads them as current.

        Those in `keep` stay, and so do those whose real paths are in `real_inputs`.
        """
        for path in {self.output_directory / name for name in entry.outputs} - set(keep):
            if os.path.realpath(path) in real_inputs:
                continue
            suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
            candidates = (Path(f"{path}{suffix}.stale") for suffix in suffixes)
            with suppress(FileNotFoundError):
                path.rename(next(each for each in candidates if not os.path.lexists(each)))

    def _get_path(self, name: str, extension: str) -> Path:
        return self.directory / (_hash_text(name) + extension)

    def _load_entry(self, path: Path) -> CacheEntry | None:
        """A missing or damaged entry only means that its case is filled again."""
        with suppress(OSError, ValueError, LookupError, TypeError, msgspec.ValidationError):
            fields = json.loads(path.read_bytes())  # format 1 may contain lone surrogates
            if "format" not in fields:
                fields = self._migrate_format_1(fields)
            entry = msgspec.convert(fields, CacheEntry)
            if "guide" in entry.outcome.settings:  # up to 0.6.0, it listed the unused donor too
                entry.outcome.settings.pop("donor", None)
            return entry
        return None

    def _migrate_format_1(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Format 1 stored paths as typed, and only the volume of the mask as used."""
        old = fields["outcome"]
        scan, masks = Path(old["scan"]), [Path(old["mask"])] if old["mask"] not in "." else []
        scan_path, *mask_paths = (
            to_portable_path(path, self.output_directory, scan.parent) for path in (scan, *masks)
        )
        used_masks = [name for name in fields["outputs"] if name.endswith("_mask.nii.gz")]
        outcome = {key: old[key] for key in ("name", "status", "output", "settings")} | {
            "scan": scan_path,
            "masks": mask_paths,
            "used_mask": used_masks[0] if used_masks else "",
            "given_volume_ml": None if old["settings"].get("dilate") else old["millilitres"],
            "used_volume_ml": old["millilitres"],
            "checks": old["self_test"],
            "warnings": [strip_directories(text, [scan, *masks]) for text in old["notes"]],
            "error_message": strip_directories(old["error"], [scan, *masks]),
        }
        return fields | {"outcome": outcome, "scan_location": self.hash_location(scan)}


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
