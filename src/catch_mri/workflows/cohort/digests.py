"""The digests of a job's input files, by which a later run recognizes them."""

from collections.abc import Iterable
from pathlib import Path

from catch_mri.core.errors import InputError
from catch_mri.io.files import compute_sha256, translate_read_errors
from catch_mri.workflows.jobs import Job

# What git-annex (DataLad) and Git LFS leave in place of a file's content.
POINTER_PREFIXES = (b"/annex/objects/", b"version https://git-lfs")


def hash_inputs(paths: Iterable[Path]) -> list[str]:
    """Raises InputError if the content of any file is unavailable."""
    inputs = []
    for path in paths:
        with translate_read_errors(path):
            if path.is_symlink() and not path.exists():
                raise InputError(f"{path} is a link to missing content. With DataLad, get it.")
            with path.open("rb") as stream:
                start = stream.read(64)
        if not start or start.startswith(POINTER_PREFIXES):
            raise InputError(f"{path} is empty or a placeholder. Fetch its content first.")
        inputs.append(f"{path.name} {compute_sha256(path)}")
    return inputs


def describe_inputs(job: Job) -> list[str]:
    """The digest of each input file, and which scan each transform and mask belongs to."""
    inputs = hash_inputs(paths := job.input_paths)
    digests = {path: line.rpartition(" ")[2] for path, line in zip(paths, inputs, strict=True)}
    inputs += [f"{scan.name} by {path.name}" for scan, path in job.transforms.items()]
    return inputs + [
        f"{mask.mask.name} on {digests.get(mask.drawn_on, mask.drawn_on.name)}"
        for mask in job.masks
        if isinstance(mask.mask, Path) and isinstance(mask.drawn_on, Path)
    ]


def get_digests(inputs: Iterable[str]) -> set[str]:
    return {line.rpartition(" ")[2] for line in inputs}
