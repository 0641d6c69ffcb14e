"""`catch batch`, `catch bids` and `catch review`: many scans in one output directory."""

__lazy_modules__ = [
    "catch_mri.cli.cohort_reporting",
    "catch_mri.workflows.cohort.batch",
    "catch_mri.workflows.cohort.bids",
    "catch_mri.workflows.cohort.bids_selection",
    "catch_mri.workflows.cohort.derivatives",
    "catch_mri.workflows.cohort.fmriprep",
    "catch_mri.workflows.cohort.review",
    "catch_mri.workflows.cohort.run",
]

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from catch_mri.cli.cohort_reporting import report_review, run_and_report_cohort
from catch_mri.cli.options import Qc, Version, with_options
from catch_mri.cli.reporting import FailOn, JsonFlag
from catch_mri.cli.variadic import VariadicCommand
from catch_mri.core.errors import ConfigError
from catch_mri.core.options import Options
from catch_mri.workflows.cohort.batch import BatchOutputs, plan_batch
from catch_mri.workflows.cohort.bids import PairingOptions, plan_bids
from catch_mri.workflows.cohort.bids_selection import BidsSelection
from catch_mri.workflows.cohort.derivatives import Derivatives
from catch_mri.workflows.cohort.fmriprep import FmriprepDataset
from catch_mri.workflows.cohort.review import review_cohort
from catch_mri.workflows.cohort.run import RunSettings

PARTICIPANT_FLAGS = ("--participant-label", "--participant_label", "--subject-label")
SESSION_FLAGS = ("--session-label", "--session_label", "--session-id")

OutputDirectory = Annotated[Path, Argument(help="The directory for the results.")]
Longitudinal = Annotated[
    bool,
    Option("--longitudinal", help="Fill a subject's sessions with one anatomy and all its masks."),
]
SkipUnmasked = Annotated[
    bool, Option("--skip-unmasked", help="Skip a scan without a mask; by default it fails.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print each scan with its masks, and write nothing.")
]
Shard = Annotated[
    str | None,
    Option(metavar="I/N", help="Fill part I of N, counted from 1, as one task of a job array."),
]


class BidsCommand(VariadicCommand):
    variadic_flags = PARTICIPANT_FLAGS + SESSION_FLAGS


@with_options
def batch(
    cases: Annotated[
        Path, Argument(help="BraTS case directories, or a table with the columns scan and mask.")
    ],
    output_directory: OutputDirectory,
    *,
    longitudinal: Longitudinal = False,
    skip_unmasked: SkipUnmasked = False,
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Also write <id>-uncertainty.nii.gz.")
    ] = False,
    output_mask: Annotated[
        bool, Option("--output-mask", help="Also write <id>-mask-used.nii.gz.")
    ] = False,
    predictions_only: Annotated[
        bool, Option("--predictions-only", help="Run no checks, and write only the images.")
    ] = False,
    qc: Qc = True,
    dry_run: DryRun = False,
    shard: Shard = None,
    as_json: JsonFlag = False,
    fail_on: FailOn = None,
    options: Options,
) -> None:
    """Fill many scans. A rerun skips those that have not changed."""
    if predictions_only and fail_on:
        raise ConfigError("--fail-on needs the checks, which --predictions-only turns off.")
    has_review_page = qc and not predictions_only
    settings = RunSettings(
        output_directory, options, has_review_page, predictions_only, _parse_shard(shard)
    )
    outputs = BatchOutputs(output_directory, uncertainty, output_mask, predictions_only)
    plan = plan_batch(cases, outputs, longitudinal=longitudinal, skip_unmasked=skip_unmasked)
    run_and_report_cohort(plan, settings, dry_run=dry_run, as_json=as_json, fail_on=fail_on)


@with_options
def bids(
    bids_dir: Annotated[Path, Argument(help="A BIDS dataset with lesion masks.")],
    output_directory: OutputDirectory,
    level: Annotated[
        Literal["participant", "subject"], Argument(help="The BIDS App's analysis level.")
    ] = "participant",
    *,
    participants: Annotated[
        list[str] | None,
        Option(*PARTICIPANT_FLAGS, metavar="LABEL...", help="Only these; or a file of labels."),
    ] = None,
    sessions: Annotated[
        list[str] | None, Option(*SESSION_FLAGS, metavar="LABEL...", help="Only these sessions.")
    ] = None,
    bids_filter_file: Annotated[
        Path | None, Option(help="A JSON file of entities by suffix, as fMRIPrep takes.")
    ] = None,
    masks: Annotated[Path | None, Option(help="Take masks only from this directory.")] = None,
    mask_pattern: Annotated[
        str | None, Option(metavar="GLOB", help="Masks are the files that match: '*_seg.nii.gz'.")
    ] = None,
    all_contrasts: Annotated[
        bool, Option("--all-contrasts", help="Also fill each session's T2w, FLAIR and the like.")
    ] = False,
    longitudinal: Longitudinal = False,
    skip_unmasked: SkipUnmasked = False,
    fmriprep: Annotated[
        Path | None,
        Option(
            metavar="DIRECTORY",
            help="Also write an input dataset for fMRIPrep. Implies --all-contrasts and "
            "--longitudinal.",
        ),
    ] = None,
    skip_bids_validator: Annotated[
        bool,
        Option("--skip-bids-validator", "--skip_bids_validator", help="No effect: none is run."),
    ] = False,
    qc: Qc = True,
    dry_run: DryRun = False,
    shard: Shard = None,
    as_json: JsonFlag = False,
    fail_on: FailOn = None,
    version: Version = False,
    options: Options,
) -> None:
    """Fill the scans of a BIDS dataset and write BIDS derivatives."""
    if fmriprep and (sessions or bids_filter_file):
        raise ConfigError(
            "--fmriprep exports whole subjects. Give --session-label and --bids-filter-file to "
            "fMRIPrep instead."
        )
    derivatives = Derivatives(bids_dir, output_directory, masks)
    settings = RunSettings(
        output_directory,
        options,
        has_review_page=qc,
        shard=_parse_shard(shard),
        derivatives=derivatives,
        fmriprep=FmriprepDataset(fmriprep, derivatives) if fmriprep else None,
    )
    selection = BidsSelection.from_arguments(participants or (), sessions or (), bids_filter_file)
    # fMRIPrep merges all anatomical scans of a subject, so they need one anatomy.
    pairing = PairingOptions(
        mask_pattern, all_contrasts or bool(fmriprep), longitudinal or bool(fmriprep), skip_unmasked
    )
    plan = plan_bids(derivatives, selection, pairing)
    run_and_report_cohort(plan, settings, dry_run=dry_run, as_json=as_json, fail_on=fail_on)


def review(
    output_directory: Annotated[Path, Argument(help="The results of catch batch or catch bids.")],
    tables: Annotated[
        list[Path] | None, Argument(help="Decisions exported from catch-qc.html.")
    ] = None,
    as_json: JsonFlag = False,
    fail_on: FailOn = None,
) -> None:
    """Merge review decisions into a cohort's summary, and rebuild its summary and review page."""
    summary = review_cohort(output_directory, tables or [])
    report_review(summary, output_directory, as_json=as_json, fail_on=fail_on)


def _parse_shard(shard: str | None) -> slice:
    if shard is None:
        return slice(None)
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ConfigError(f"--shard is {shard!r}; expected I/N with I from 1 to N, such as 3/20.")
    return slice(int(match[1]) - 1, None, int(match[2]))
