"""The options of a fill, declared once for the command line and the Python API."""

# ruff: noqa: RUF009  (`declare_option` returns a `dataclasses.field`)

import math
import os
from collections.abc import Collection, Iterable
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypedDict, cast, get_args, get_origin

from catch_mri.core.errors import ConfigError

Aggregate = Literal["mean", "median"]
Device = Literal["auto", "cpu", "cuda", "mps"]
MaskAlignment = Literal["index", "world", "qform"]

MAX_DILATION = 50  # voxels or mm


@dataclass(frozen=True, slots=True)
class OptionSpec:
    """How an option is validated, and how `--help` shows it."""

    value_type: Any  # bool, int, float, str, Path, list[int] or a Literal
    help: str
    minimum: float | None = None
    maximum: float | None = None
    metavar: str | None = None
    aliases: tuple[str, ...] = ()


def declare_option(default: object, value_type: Any, help_text: str, **details: Any) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(value_type, help_text, **details)})


def get_option_spec(option: Field[Any]) -> OptionSpec:
    return option.metadata["spec"]


def get_flag_name(option: Field[Any]) -> str:
    return "--" + option.name.replace("_", "-")


@dataclass(frozen=True, slots=True, kw_only=True)
class MaskOptions:
    """Which voxels of a scan a mask selects. Values are validated and converted on creation."""

    label: int | Collection[int] | None = declare_option(
        None, list[int], "Take only this mask label as lesion; repeatable.", minimum=1, metavar="N"
    )
    threshold: float | None = declare_option(
        None, float, "Mask values above this are lesion [0.5, or half a soft mask's maximum]."
    )
    dilate: int = declare_option(
        0, int, "Dilate the mask by this many voxels.", minimum=0, maximum=MAX_DILATION
    )
    dilate_mm: float = declare_option(
        0.0, float, "Dilate the mask by this distance in mm.", minimum=0, maximum=MAX_DILATION
    )
    mask_alignment: MaskAlignment | None = declare_option(
        None,
        MaskAlignment,
        "Match mask and scan by voxel index, by world coordinates (sform first) or by qform "
        "[as the headers imply].",
    )
    keep_slice_gaps: bool = declare_option(
        False, bool, "Do not interpolate a mask that was drawn on every nth slice."
    )
    allow_missing_labels: bool = declare_option(
        False, bool, "Accept a mask that has only some of the --label values."
    )
    allow_atypical_scan: bool = declare_option(
        False, bool, "Skip the checks for CT, head size and a mask in the background."
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, _parse_option(option, getattr(self, option.name)))
        if self.label is not None and self.threshold is not None:
            raise ConfigError("Give either --label or --threshold, not both.")
        if self.dilate and self.dilate_mm:
            raise ConfigError("Give either --dilate or --dilate-mm, not both.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Options(MaskOptions):
    """None selects the default of the weights file or of torch."""

    fill: str | None = declare_option(
        None,
        str,
        "Sharp anatomy (the default), the lowest error, or white matter.",
        metavar="anatomy|mean|white",
    )
    samples: int | None = declare_option(
        None, int, "Draw this many fills; see --aggregate.", minimum=1, maximum=1000
    )
    aggregate: Aggregate | None = declare_option(
        None, Aggregate, "Combine the samples [keep the most typical one]."
    )
    steps: int | None = declare_option(
        None, int, "Denoising steps per sample.", minimum=1, maximum=1000
    )
    seed: int | None = declare_option(None, int, "The same seed gives the same fill [0].")
    weights: str | os.PathLike[str] | None = declare_option(
        None, Path, "A model from `catch train` [the shipped one]."
    )
    device: Device = declare_option("auto", Device, "Where the network runs.")
    threads: int | None = declare_option(
        None,
        int,
        "CPU threads [all cores].",
        minimum=1,
        maximum=1024,
        aliases=("--nthreads", "--n_cpus"),
    )


class OptionKeywords(TypedDict, total=False):
    """`Options` as keyword arguments, for editors and type checkers. A test keeps them equal."""

    label: int | Collection[int] | None
    threshold: float | None
    dilate: int
    dilate_mm: float
    mask_alignment: MaskAlignment | None
    keep_slice_gaps: bool
    allow_missing_labels: bool
    allow_atypical_scan: bool
    fill: str | None
    samples: int | None
    aggregate: Aggregate | None
    steps: int | None
    seed: int | None
    weights: str | os.PathLike[str] | None
    device: Device
    threads: int | None


def _parse_option(option: Field[Any], value: Any) -> object:
    """Convert `value` to the option's built-in type, or raise `ConfigError`."""
    if value is None:
        return option.default
    spec = get_option_spec(option)
    try:
        return _convert_value(value, spec)
    except ValueError as error:
        name = get_flag_name(option)
        raise ConfigError(f"{name} must be {error}, not {value!r}.") from error


def _convert_value(value: Any, spec: OptionSpec) -> object:
    """The message of a `ValueError` describes the expected value."""
    if spec.value_type == list[int]:
        items = value.tolist() if hasattr(value, "tolist") else value  # NumPy arrays and scalars
        items = items if isinstance(items, Iterable) else [items]
        if not (numbers := {_convert_number(item, spec) for item in items}):
            raise ValueError("one or more integers")
        return tuple(sorted(numbers))
    if spec.value_type in (int, float):
        return _convert_number(value, spec)
    if spec.value_type is bool or get_origin(spec.value_type) is Literal:
        choices = get_args(spec.value_type) or (True, False)
        if value not in choices:
            raise ValueError("one of " + ", ".join(map(str, choices)))
        return choices[choices.index(value)]
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path" if spec.value_type is Path else "a string")
    return value


def _convert_number(value: Any, spec: OptionSpec) -> float:
    is_integer = spec.value_type is not float
    expected = "an integer" if is_integer else "a finite number"
    if not isinstance(value, Real) or not -math.inf < float(value) < math.inf:
        raise ValueError(expected)
    number = int(cast(float, value)) if is_integer else float(value)
    if is_integer and number != value:
        raise ValueError(expected)
    if spec.minimum is not None and number < spec.minimum:
        raise ValueError(f"{expected} of at least {spec.minimum}")
    if spec.maximum is not None and number > spec.maximum:
        raise ValueError(f"{expected} of at most {spec.maximum}")
    return number
