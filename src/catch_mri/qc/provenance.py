"""The methods paragraph and the JSON sidecars. Neither holds an absolute path."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from catch_mri.core.version import __version__
from catch_mri.qc.results import Checks

METHODS_FILE = "catch-methods.txt"
REFERENCE = (
    "Albertsen SW, Bjoernstrup H, Said SD, Mehdipour Ghazi M (2026). CATCH: Counterfactual "
    "Anatomical Tissue Inpainting with Conditional Haar Diffusion. arXiv:2609.29591."
)
DESCRIPTIONS = {
    "filled": "The source scan with its lesion replaced by synthetic tissue.",
    "mask": "The voxels that were replaced.",
    "uncertainty": "The standard deviation of each replaced voxel, in the scan's units.",
}
NETWORK = (
    "a conditional diffusion model on Haar wavelet coefficients, which builds on CATCH "
    "(Albertsen et al., 2026)"
)
FILL_METHODS = {
    "mean": f"the conditional mean predicted by {NETWORK}",
    "white": "the intensity and noise of the surrounding white matter",
}
GUIDE_METHOD = (
    "the anatomy of the person's own scan without the lesion, mapped to the scan's contrast, or, "
    f"where that scan did not reach, with that of {NETWORK}"
)
# The directories of an absolute POSIX or Windows path that has no spaces.
ABSOLUTE_DIRECTORY_PATTERN = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?(?:[/\\][^\s/\\]+)+[/\\]""")


def describe_methods(settings: Iterable[Mapping[str, Any]]) -> str:
    """One paragraph for each distinct entry of `settings`, which has one entry per filled scan."""
    counts = Counter(json.dumps(dict(entry), sort_keys=True) for entry in settings if entry)
    paragraphs = [
        _describe_settings(json.loads(entry), count, counts.total())
        for entry, count in counts.most_common()
    ]
    return "\n\n".join([*paragraphs, REFERENCE]) + "\n" if paragraphs else ""


def build_sidecar(
    kind: Literal["filled", "mask", "uncertainty"],
    settings: Mapping[str, Any],
    *,
    sources: Sequence[str | Path] = (),
    checks: Checks | None = None,
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """The fields of the JSON file beside one output image."""
    sidecar: dict[str, Any] = {
        "Description": DESCRIPTIONS[kind],
        "GeneratedBy": [{"Name": "catch", "Version": __version__}],
        "SourceFiles": [Path(source).name for source in sources],
        "InpaintingSettings": dict(settings),
        "InpaintingMethods": describe_methods([settings]).strip(),
        "InpaintingWarnings": [strip_directories(warning, sources) for warning in warnings],
    }
    if kind == "mask":
        sidecar["Type"] = "Lesion"
    if kind == "filled" and checks:
        sidecar["InpaintingChecks"] = asdict(checks)
    return sidecar


def strip_directories(text: str, paths: Iterable[str | Path] = ()) -> str:
    """Reduce the absolute paths in `text` to file names.

    A directory name with spaces is recognised if it leads to one of `paths`.
    """
    directories = {
        str(directory) + os.sep
        for path in paths
        for directory in Path(path).parents
        if directory.name and directory.is_absolute()
    }
    for directory in sorted(directories, key=len, reverse=True):
        text = re.sub(rf"{re.escape(directory)}(?:[^\s/\\]+[/\\])*", "", text)
    return ABSOLUTE_DIRECTORY_PATTERN.sub("", text)


def _describe_settings(settings: dict[str, Any], count: int, total: int) -> str:
    scope = "" if count == total else f" in {count} of {total} scans"
    version = settings.pop("version", __version__)
    method = FILL_METHODS.get(settings.get("fill", ""), f"synthetic anatomy derived from {NETWORK}")
    if "guide" in settings and settings.get("fill") != "white":
        method = GUIDE_METHOD
    sentences = [
        f"Lesions{scope} were inpainted with catch {version}.",
        f"Masked voxels were replaced with {method}; all other voxels kept their values.",
    ]
    if donor := settings.pop("donor", None):
        sentences.append(f"Anatomical detail was warped onto the model's prediction from {donor}.")
    if rule := settings.pop("lesion", None):
        sentences.append(f"The lesion was defined as {rule}.")
    if weights := settings.pop("weights", None):
        sentences.append(f"The network weights have the digest {weights}.")
    listed = [f"{key} = {value}" for key, value in settings.items() if value is not None]
    if listed:
        sentences.append(f"The settings were: {', '.join(listed)}.")
    return " ".join(sentences)
