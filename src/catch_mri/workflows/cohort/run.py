"""Run a plan: check it, fill this process's part of it, and summarize."""

__lazy_modules__ = [
    "torch",
    "catch_mri.core.distributed",
    "catch_mri.inference.inpainter",
    "catch_mri.workflows.cohort.pipeline",
]

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from catch_mri.core.distributed import (
    barrier,
    gather_objects,
    get_rank,
    get_rank_shard,
    join_process_group,
)
from catch_mri.core.options import Options
from catch_mri.inference.inpainter import Inpainter
from catch_mri.io.files import check_outputs, check_writable
from catch_mri.workflows.cohort.derivatives import Derivatives
from catch_mri.workflows.cohort.fmriprep import FmriprepDataset
from catch_mri.workflows.cohort.outcome import Outcome
from catch_mri.workflows.cohort.ownership import claim_outputs
from catch_mri.workflows.cohort.pipeline import JobPipeline
from catch_mri.workflows.cohort.plan import Plan
from catch_mri.workflows.cohort.recorder import Recorder
from catch_mri.workflows.cohort.resume_cache import ResumeCache
from catch_mri.workflows.cohort.summary import (
    REPORT_FILES,
    Summary,
    read_stored_decisions,
    remove_summary,
    write_summary,
)
from catch_mri.workflows.jobs import check_jobs

# Called with each outcome of this process, and the number of cases that it has.
OutcomeCallback = Callable[[Outcome, int], None]


@dataclass(frozen=True, slots=True)
class RunSettings:
    output_directory: Path
    options: Options
    has_review_page: bool = True
    predictions_only: bool = False  # no checks, cache entries or summary
    shard: slice = slice(None)  # this array task's part of the cases
    derivatives: Derivatives | None = None
    fmriprep: FmriprepDataset | None = None


def check_plan(plan: Plan, settings: RunSettings) -> Plan:
    """Refuse a run that would replace an input or another source's result. Writes nothing."""
    directory = settings.output_directory
    check_jobs(plan.jobs, settings.options)
    check_outputs([directory / name for name in REPORT_FILES], [plan.source])
    read_stored_decisions(directory)  # a damaged file must stop the run before the fills
    if settings.fmriprep:
        settings.fmriprep.check_directory()
    return claim_outputs(plan, ResumeCache(directory))


def run_cohort(plan: Plan, settings: RunSettings, on_outcome: OutcomeCallback) -> Summary:
    """Returns the outcomes of this run's cases, from every process under torchrun."""
    plan = check_plan(plan, settings)
    inpainter = Inpainter(settings.options)
    check_writable(settings.output_directory)
    recorder = Recorder(ResumeCache(settings.output_directory), plan, settings.has_review_page)
    pipeline = JobPipeline(inpainter, recorder, settings.predictions_only)
    jobs = get_rank_shard(plan.jobs[settings.shard])
    exclusions = get_rank_shard(plan.exclusions[settings.shard])
    case_count = len(exclusions) + sum(len(job.scans) for job in jobs)
    with join_process_group(torch.device("cpu")):
        if settings.derivatives:
            settings.derivatives.write_description()
        remove_summary(settings.output_directory)  # an interrupted run must not leave an old one
        if settings.predictions_only:
            excluded = list(map(recorder.summarize_exclusion, exclusions))
        else:
            recorder.remove_unlisted_failures()
            recorder.record_pending(jobs)
            excluded = list(map(recorder.record_exclusion, exclusions))
        outcomes = []
        for outcome in chain(excluded, pipeline.run_jobs(jobs)):
            on_outcome(outcome, case_count)
            outcomes.append(outcome)
        summary = Summary([each for shard in gather_objects(outcomes) for each in shard], {})
        if get_rank() == 0 and not settings.predictions_only:
            summary = _finish_run(summary.outcomes, recorder.cache, settings)
        barrier()  # torchrun kills every worker as soon as one exits with an error
    return summary


def _finish_run(outcomes: Sequence[Outcome], cache: ResumeCache, settings: RunSettings) -> Summary:
    names = {outcome.name for outcome in outcomes}
    summary = write_summary(cache, names, settings.has_review_page)
    warnings = list(summary.warnings)
    if settings.fmriprep and (subjects := settings.fmriprep.export_subjects(names)):
        directory = settings.fmriprep.directory
        warnings.append(
            f"{directory} omits subjects with unfilled or failed scans: {', '.join(subjects)}."
        )
    return Summary(outcomes, summary.decisions, warnings)
