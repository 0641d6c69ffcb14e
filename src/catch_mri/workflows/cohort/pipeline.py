"""Fill jobs with one model, reading and writing while the network computes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import zip_longest

from catch_mri.core.errors import CatchError
from catch_mri.inference.inpainter import Inpainter
from catch_mri.inputs.person import Person
from catch_mri.workflows.cohort.digests import describe_inputs
from catch_mri.workflows.cohort.outcome import Outcome
from catch_mri.workflows.cohort.recorder import Recorder
from catch_mri.workflows.filling import describe_settings
from catch_mri.workflows.jobs import Job, fill_job, read_job
from catch_mri.workflows.result import ScanResult

MAX_OVERLAPPED_VOXEL_COUNT = 40_000_000  # about 0.5 GB of arrays; a BraTS scan has 9 million


@dataclass(frozen=True, slots=True)
class JobState:
    """A job between the stages of the pipeline. It is finished once it has `outcomes`."""

    job: Job
    inputs: list[str]
    person: Person | None = None
    results: Sequence[ScanResult] = ()
    outcomes: Sequence[Outcome] | None = None
    error_message: str = ""

    @property
    def voxel_count(self) -> int:
        return sum(subject.mask.size for subject in self.person.subjects) if self.person else 0


@dataclass(frozen=True, slots=True)
class JobPipeline:
    """Any exception in a job, running out of memory included, fails only that job."""

    inpainter: Inpainter
    recorder: Recorder
    predictions_only: bool

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        """Read one job, fill one and write one at a time. Nothing is read beside a large job."""
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reading: Future[JobState] | None = None
            writing: Future[Sequence[Outcome]] | None = None
            for job, next_job in zip_longest(jobs, jobs[1:]):
                state = (reading or reader.submit(self._read_inputs, job)).result()
                reading, is_large = None, state.voxel_count > MAX_OVERLAPPED_VOXEL_COUNT
                if next_job and not is_large:
                    reading = reader.submit(self._read_inputs, next_job)
                previous = writing
                writing = writer.submit(self._write_outputs, self._fill_scans(state))
                del state  # its arrays must be freed before the next job is read
                if previous:
                    yield from previous.result()
                if is_large:
                    wait([writing])
            if writing:
                yield from writing.result()

    def _read_inputs(self, job: Job) -> JobState:
        state = JobState(job, inputs=[])
        try:
            if not self.predictions_only:
                state = replace(state, inputs=describe_inputs(job))
                settings = describe_settings(self.inpainter, is_guided=job.guide is not None)
                if outcomes := self.recorder.reuse_results(job, state.inputs, settings):
                    return replace(state, outcomes=outcomes)
            return replace(state, person=read_job(job, self.inpainter.options))
        except Exception as error:
            return replace(state, error_message=_describe_error(job, error))

    def _fill_scans(self, state: JobState) -> JobState:
        if state.person is None:
            return state
        try:
            checks = not self.predictions_only
            results = fill_job(state.job, state.person, self.inpainter, checks=checks)
            return replace(state, results=results)
        except Exception as error:
            return replace(state, error_message=_describe_error(state.job, error))

    def _write_outputs(self, state: JobState) -> Sequence[Outcome]:
        job, message = state.job, state.error_message
        if state.outcomes:
            return state.outcomes
        try:
            if state.results and self.predictions_only:
                return self.recorder.commit_predictions(job, state.results)
            if state.results:
                return self.recorder.commit_results(job, state.inputs, state.results)
        except Exception as error:
            message = _describe_error(job, error)
        if self.predictions_only:
            return [self.recorder.build_outcome(job, scan, "failed", message) for scan in job.scans]
        return self.recorder.record_failure(job, state.inputs, message)


def _describe_error(job: Job, error: Exception) -> str:
    return str(error) if isinstance(error, CatchError) else f"{job.scans[0].path}: {error!r}"
