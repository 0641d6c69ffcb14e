"""`catch lit`: a replacement for neuroLIT's inpainting command."""

__lazy_modules__ = ["catch_mri.workflows.neurolit"]

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from catch_mri.cli.options import print_version, with_options
from catch_mri.cli.reporting import FailOn, JsonFlag, run_and_report
from catch_mri.core.options import MaskOptions, Options
from catch_mri.workflows.neurolit import build_neurolit_job

OUTPUT_FLAGS = ("-o", "--sd", "--out_dir", "--output_dir", "--output_directory")
# These configure neuroLIT's own network and sampler. They are accepted, and have no effect.
IGNORED_SWITCHES = ("--keepgeom", "--slow")
IGNORED_OPTIONS = (
    *("--batch_size", "--min_auto_img_size", "--min-auto-img-size", "--scheduler"),
    *("--num_inference_steps", "--num_resample_steps", "--num_resample_jumps"),
)

NeurolitVersion = Annotated[
    bool,
    Option("-v", "--version", callback=print_version, is_eager=True, help="Show the version."),
]
NeurolitThreshold = Annotated[float | None, Option(help="Mask values above this are lesion [0].")]


@with_options
def lit(
    scan: Annotated[Path, Option("-i", "--input_image", "--t1", help="The T1 scan.")],
    mask: Annotated[Path, Option("-m", "--lesion_mask", "--mask_image", help="The lesion.")],
    output_directory: Annotated[Path, Option(*OUTPUT_FLAGS, help="The output directory.")],
    is_fastsurfer: Annotated[
        bool, Option("--fastsurfer_dir", help="The output directory is a FastSurfer subject's.")
    ] = False,
    ignored_switch: Annotated[bool, Option(*IGNORED_SWITCHES, hidden=True)] = False,
    ignored_option: Annotated[str | None, Option(*IGNORED_OPTIONS, hidden=True)] = None,
    as_json: JsonFlag = False,
    fail_on: FailOn = None,
    version: NeurolitVersion = False,
    threshold: NeurolitThreshold = None,
    *,
    options: Options,
) -> None:
    """Fill one scan, with the flags and file names of neuroLIT.

    As in lit-inpainting, every mask value above 0 is lesion, unless --threshold says otherwise.
    """
    options = apply_neurolit_threshold(options, threshold)
    job = build_neurolit_job(scan, mask, output_directory, is_fastsurfer=is_fastsurfer)
    run_and_report(job, options, as_json=as_json, fail_on=fail_on)


def apply_neurolit_threshold[T: MaskOptions](options: T, threshold: float | None) -> T:
    """Select every mask value above 0, as neuroLIT does, unless the user gave another rule."""
    has_rule = options.label is not None or threshold is not None
    return replace(options, threshold=threshold if has_rule else 0)
