"""Parse BIDS file names, and tell scans and lesion masks from other images."""

import glob
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from catch_mri.io.brats import IMAGE_EXTENSION_PATTERN

ANATOMICAL_SUFFIXES = (
    *("T1w", "UNIT1", "T2w", "FLAIR", "PDw", "T2starw", "inplaneT1", "inplaneT2"),
)
# A mask's name may say that it was drawn on one of these.
MODALITIES = {name.lower(): name for name in (*ANATOMICAL_SUFFIXES, "dwi", "ADC", "swi", "ct")} | {
    "t1": "T1w",
    "t2": "T2w",
}
MASK_SUFFIXES = ("roi", "mask", "seg", "dseg", "probseg")
# The entities that tell one acquisition from another.
ACQUISITION_ENTITIES = (
    *("sub", "ses", "task", "acq", "ce", "rec", "run", "echo"),
    *("flip", "inv", "mt", "part", "chunk", "res"),
)
INDEX_ENTITIES = ("run", "echo", "flip", "inv", "chunk")
LESION_NOUNS = "lesion|tumou?r|stroke|infarct"
LESION_TERM_PATTERN = re.compile(
    rf"(t[12]w?|flair|dwi|wm|ms|stroke|manual)?({LESION_NOUNS})s?(mask)?\d*", re.IGNORECASE
)
LESION_HINT_PATTERN = re.compile(LESION_NOUNS, re.IGNORECASE)
TISSUE_LABELS = ("brain", "head", "ribbon", "aseg", "aparcaseg", "gm", "wm", "csf")


@dataclass(frozen=True, slots=True, eq=False)
class BidsFile:
    path: Path
    entities: dict[str, str]  # `sub` and `ses` are the directories' where the name lacks them
    words: tuple[str, ...]  # the parts of the name that are not entities
    suffix: str
    error_message: str  # set if the name contradicts its directories

    @property
    def session(self) -> str | None:
        return self.entities.get("ses")

    @property
    def space(self) -> str | None:
        """None for the scanner's space, which `space-orig` and `space-T1w` also denote."""
        space = self.entities.get("space")
        return None if space is None or space.lower() in ("orig", *MODALITIES) else space

    @property
    def acquisition(self) -> frozenset[tuple[str, str]]:
        """`run-01` equals `run-1`."""
        return frozenset(
            (key, value.lstrip("0") if key in INDEX_ENTITIES else value)
            for key, value in self.entities.items()
            if key in ACQUISITION_ENTITIES
        )

    @property
    def case_name(self) -> str:
        parts = [f"{key}-{value}" for key, value in self.entities.items()]
        return "_".join(parts if self.suffix == "T1w" else [*parts, *self.words])

    @property
    def modality(self) -> str | None:
        """The suffix of the scan that a mask's name says it is aligned with."""
        words = (self.entities.get("space", ""), *self.words)
        return next(
            (MODALITIES[word.lower()] for word in words if word.lower() in MODALITIES), None
        )

    @property
    def is_scan(self) -> bool:
        return self.suffix in ANATOMICAL_SUFFIXES and self._is_magnitude_image

    @property
    def is_misspelled_scan(self) -> bool:
        return (
            self.suffix.lower() in ("t1w", "t1") and not self.is_scan and self._is_magnitude_image
        )

    @property
    def _is_magnitude_image(self) -> bool:
        is_magnitude = self.entities.get("part", "mag") == "mag"
        return is_magnitude and "label" not in self.entities and not self.mentions_lesion

    @property
    def is_lesion_mask(self) -> bool:
        """Values are matched whole: `desc-nolesion` and `desc-perilesional` are not lesions."""
        is_term = LESION_TERM_PATTERN.fullmatch
        if self.suffix not in MASK_SUFFIXES and not is_term(self.suffix):
            return False
        label, description = self.entities.get("label", ""), self.entities.get("desc", "")
        if is_term(label):
            return bool(is_term(description)) or not LESION_HINT_PATTERN.search(description)
        if description:  # label-L is "lesion" in the specification, and often "left" in datasets
            return label in ("", "L", "R") and bool(is_term(description))
        if label:
            return label == "L"
        return bool(self._free_words) and all(map(is_term, self._free_words))

    @property
    def is_plain_roi(self) -> bool:
        """fMRIPrep takes a `_roi` file in the raw dataset as the lesion."""
        is_named = self._free_words or self.entities.keys() & {"label", "desc"}
        return self.suffix == "roi" and not is_named

    @property
    def mentions_lesion(self) -> bool:
        pairs = (pair for pair in self.entities.items() if pair[0] not in ACQUISITION_ENTITIES)
        return bool(LESION_HINT_PATTERN.search(" ".join([*map("-".join, pairs), *self.words])))

    @property
    def is_mask_candidate(self) -> bool:
        """Possibly a lesion mask, under a name that is not recognized."""
        names = {name.lower() for name in (*self.entities.values(), *self.words)}
        is_mask = self.suffix.lower() in ("roi", "mask", "msk", "seg")
        return self.mentions_lesion or (is_mask and names.isdisjoint(TISSUE_LABELS))

    @property
    def _free_words(self) -> list[str]:
        return [w for w in self.words if w not in MASK_SUFFIXES and w.lower() not in MODALITIES]


def parse_bids_path(path: Path, root: Path) -> BidsFile:
    parts = IMAGE_EXTENSION_PATTERN.sub("", path.name).split("_")
    named = dict(part.split("-", 1) for part in parts if "-" in part)
    located = dict(name.split("-", 1) for name in path.relative_to(root).parts[:-1] if "-" in name)
    contradicted = [key for key, value in located.items() if named.get(key, value) != value]
    error_message = "".join(
        f"{path} is named {key}-{named[key]} but is in the directory {key}-{located[key]}."
        for key in contradicted[:1]
    )
    words = tuple(part for part in parts if "-" not in part)
    suffix = "" if "-" in parts[-1] else parts[-1]
    return BidsFile(path, located | named | located, words, suffix, error_message)


def iterate_images(
    root: Path, subjects: Collection[str] = (), datatype: str = "anat"
) -> Iterator[BidsFile]:
    """The images in the subjects' `datatype` directories, above those, and directly in `root`.

    `subjects` are directory names such as `sub-01`; empty means all. Each call lists `root`.
    """
    prefixes = tuple(f"{subject}_" for subject in subjects) or "sub-"
    paths = {path for path in root.glob("sub-*_*") if path.name.startswith(prefixes)}
    for directory in list(map(glob.escape, subjects)) or ["sub-*"]:
        for level in ("", f"/{datatype}", "/ses-*", f"/ses-*/{datatype}"):
            paths.update(root.glob(f"{directory}{level}/*"))
    for path in sorted(paths):
        if IMAGE_EXTENSION_PATTERN.search(path.name) and not path.name.startswith("."):
            yield parse_bids_path(path, root)
