"""Input paths as a cohort records them, without the user's directories."""

import os
from pathlib import Path

from catch_mri.io.json_files import escape_surrogates


def resolve_location(path: Path) -> Path:
    """The absolute path, without following a link to a file: DataLad's point into its annex."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def to_portable_path(path: Path, output_directory: Path, source_directory: Path) -> str:
    """`path` relative to `output_directory`, for files that users publish.

    A relative path through the file system's root would spell out the absolute path. Such a
    source is named by its conventional BIDS location, `sourcedata/<name>`, instead.
    """
    path, base = resolve_location(path), output_directory.resolve()
    root = source_directory.resolve()
    if path.parts[:2] == base.parts[:2]:
        relative = Path(os.path.relpath(path, base))
    elif path.is_relative_to(root) and root.name:
        relative = "sourcedata" / path.relative_to(root.parent)
    else:
        relative = Path("sourcedata", path.name)
    return escape_surrogates(relative.as_posix())
