"""`catch regions`: the regions that a lesion affects, for one case or a cohort."""

__lazy_modules__ = ["catch_mri.workflows.regions"]

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from catch_mri.cli.messages import print_error, print_message, print_warning
from catch_mri.cli.neurolit import NeurolitThreshold, NeurolitVersion, apply_neurolit_threshold
from catch_mri.cli.options import with_options
from catch_mri.core.errors import CatchError, ConfigError
from catch_mri.core.options import MaskOptions
from catch_mri.workflows.regions import (
    RegionJob,
    RegionResult,
    RegionSettings,
    list_cohort_jobs,
    report_case,
    report_cohort,
)


@with_options
def regions(
    labels: Annotated[
        Path | None, Argument(help="A label map, such as aparc+aseg.mgz, or a probability map.")
    ] = None,
    mask: Annotated[Path | None, Argument(help="The lesion, aligned with it, on any grid.")] = None,
    labels_option: Annotated[
        Path | None, Option("-i", "--image", help="LABELS; with --table, a path with {case}.")
    ] = None,
    mask_option: Annotated[
        Path | None, Option("-m", "--mask", help="MASK; with --table, a path with {case}.")
    ] = None,
    table: Annotated[
        Path | None, Option(help="A cohort: a table with the columns case, labels and mask.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--out", "--output", help="The marked map; with --table, a directory."),
    ] = None,
    report: Annotated[Path | None, Option("-r", "--report", help="Write the table as CSV.")] = None,
    lut: Annotated[
        Path | None, Option("-l", "--lut", help="Label names [those in $FREESURFER_HOME].")
    ] = None,
    lesion_label: Annotated[
        int | None,
        Option(min=0, max=2**24, help="The lesion's value in --out [99; 0 for probabilities]."),
    ] = None,
    version: NeurolitVersion = False,
    threshold: NeurolitThreshold = None,
    # This mask option has no effect here, since a region map is never checked as a scan.
    allow_atypical_scan: Annotated[bool, Option("--allow-atypical-scan", hidden=True)] = False,
    *,
    options: MaskOptions,
) -> None:
    """List the regions that a lesion replaces, reduces or touches.

    As in `catch lit`, every mask value above 0 is lesion, unless --threshold says otherwise.
    """
    if (labels and labels_option) or (mask and mask_option):
        raise ConfigError("Give LABELS and MASK either as arguments or as -i and -m.")
    labels, mask = labels or labels_option, mask or mask_option
    settings = RegionSettings(apply_neurolit_threshold(options, threshold), lut, lesion_label)
    if table:
        if not report:
            raise ConfigError("--table needs --report, the path of the cohort's table.")
        if mask and "{case}" not in str(mask):
            raise ConfigError(f"With --table, the mask's path must contain {{case}}: {mask}.")
        jobs = list_cohort_jobs(table, labels, mask, output)
        _print_cohort(report_cohort(table, jobs, report, settings), report)
    elif labels and mask:
        _print_case(report_case(RegionJob("", labels, mask, output), report, settings))
    else:
        raise ConfigError("Give LABELS and MASK, or --table.")


def _print_case(result: "RegionResult") -> None:
    for warning in result.warnings:
        print_warning(warning)
    if not result.affected:
        print_message("The lesion touches no region.")
        return
    print_message("Label  Effect    Lesion ml  % of region  Name")
    for name, overlap in result.affected:
        label, effect = overlap.label or "-", overlap.effect
        line = f"{label:>5}  {effect:8}  {overlap.lesion_ml:9.3f}  {overlap.percent:11.1f}  {name}"
        print_message(line.rstrip())


def _print_cohort(results: "list[RegionResult]", report: Path) -> None:
    for result in results:
        for warning in result.warnings:
            print_warning(f"{result.job.case}: {warning}")
        if result.error_message:
            print_error(f"{result.job.case}: {result.error_message}")
    print_message(f"Wrote {report}")
    if failure_count := sum(bool(result.error_message) for result in results):
        raise CatchError(f"{failure_count} of {len(results)} maps failed.")
