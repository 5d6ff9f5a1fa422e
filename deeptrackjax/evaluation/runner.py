"""Runs trackers over sequences and seeds: `run_missing_trials` -> `compute_jobs` -> `run_jobs`."""

import collections
import contextlib
import functools
import itertools
import json
import logging
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from deeptrackjax.core import hashing
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.core.tracker import Tracker
from deeptrackjax.evaluation import parallel, protocols, result_paths, store
from deeptrackjax.evaluation.frame_cache import FrameCache, FrameRange
from deeptrackjax.evaluation.parallel import SERIAL, ParallelConfig
from deeptrackjax.evaluation.protocols import Trial
from deeptrackjax.evaluation.trials import TrialInput, TrialResult, run_trials
from deeptrackjax.evaluation.variants import Run
from deeptrackjax.io import jax_config
from deeptrackjax.io.datasets import Sequence
from deeptrackjax.tracking import batching, factory

LOG_INTERVAL_SECONDS = 30  # Between progress reports, if standard error is not a terminal.
MAX_LOADED_TRACKERS = 8  # In one process, unless a batch has more slots. `factory` keeps as many programs.
# A worker returns a task's results together, so this bounds the work that an interruption loses.
TASK_FRAMES_PER_SLOT = 1000
MIN_TASKS_PER_WORKER = 4  # So that all workers end at about the same time.

logger = logging.getLogger(__name__)
_recent_trackers: dict[tuple[TrackerSpec, str], Tracker] = {}  # By spec and identity, the oldest first.


class TrackerSummary(NamedTuple):
    """What the command's process needs to know of a tracker to plan its jobs."""

    identity: str  # As JSON. A worker's tracker must match it.
    program_key: str | None
    batch_size: int


class Job(NamedTuple):
    """One trial of one run with one seed. It is picklable, so that any process can compute it."""

    run: Run
    seed: int
    sequence: Sequence
    trial: Trial
    tracker: TrackerSummary


def evaluate_runs(
    runs: list[Run],
    sequences: list[Sequence],
    results_directory: Path,
    seed_count: int = 1,
    protocol: str = "ope",
    parallel_config: ParallelConfig = SERIAL,
) -> list[Path]:
    """Calls `run_missing_trials` with the trials of an OTB `protocol` on `sequences`."""
    trials = {sequence: protocols.make_trials(sequence, protocol) for sequence in sequences}
    return run_missing_trials(runs, trials, results_directory, seed_count, parallel_config)


def run_missing_trials(
    runs: list[Run],
    trials: dict[Sequence, list[Trial]],
    results_directory: Path,
    seed_count: int = 1,
    parallel_config: ParallelConfig = SERIAL,
    name_by_hash: bool = False,
) -> list[Path]:
    """Computes and stores every result that the store lacks, and returns the directory of each run.

    Only this process writes files, so a worker may die at any time.

    Args:
        runs: The runs.
        trials: The trials of each sequence.
        results_directory: The parent of the runs' directories.
        seed_count: The number of consecutive seeds, from `Run.seed`, that each trial is repeated with.
        parallel_config: Where to compute the trials.
        name_by_hash: Whether a run's directory is named after its identity, in place of `Run.name`. A changed
            loss or setting then selects a new directory, and is not an error.
    """
    # Reading the frames first reports an incomplete data set before any tracker is built.
    frame_hashes = {sequence: store.hash_frames(sequence) for sequence in trials}
    get_summary = functools.cache(lambda spec: summarize_tracker(spec, parallel_config.batch_size))
    identities = [
        store.make_run_identity(run, json.loads(get_summary(run.resolve_spec()).identity)) for run in runs
    ]
    run_directories = [
        store.get_hashed_run_directory(results_directory, run, identity)
        if name_by_hash
        else store.get_run_directory(results_directory, run)
        for run, identity in zip(runs, identities, strict=True)
    ]
    with contextlib.ExitStack() as stack:
        for run_directory, run, identity in zip(run_directories, runs, identities, strict=True):
            stack.enter_context(store.lock_run_directory(run_directory, run, identity))
        # Runs that share a directory share their jobs. Each is stored with the hash of its inputs.
        missing: dict[tuple[Path, Sequence], tuple[Job, str]] = {}
        combinations = itertools.product(range(seed_count), zip(runs, run_directories, strict=True), trials)
        for seed_index, (run, run_directory), sequence in combinations:
            seed = run.seed + seed_index
            tracker = get_summary(run.resolve_spec(sequence.name))
            for trial in trials[sequence]:
                directory = result_paths.get_result_directory(run_directory, seed, trial.name)
                inputs_hash = store.hash_inputs(frame_hashes[sequence], trial)
                if not store.has_result(directory, sequence, inputs_hash):
                    missing[directory, sequence] = Job(run, seed, sequence, trial, tracker), inputs_hash
        jobs, destinations = [job for job, _ in missing.values()], list(missing)
        with contextlib.closing(compute_jobs(jobs, parallel_config)) as results:
            for index, result in results:
                if isinstance(result, InputError):
                    raise result
                store.write_result(*destinations[index], result, missing[destinations[index]][1])
    return run_directories


def compute_jobs(
    jobs: list[Job], config: ParallelConfig, **progress_options: Any
) -> Generator[tuple[int, TrialResult | InputError]]:
    """Distributes `jobs` over the workers of `config`, and yields each one's index and result as it ends.

    The result of a job that diverges is its error. The progress bar, from `tqdm`, gets `progress_options`.
    """
    indices, start_time = {id(job): index for index, job in enumerate(jobs)}, time.perf_counter()
    if config.worker_count > 1 and not config.scheduler_address and jax_config.get_cache_directory():
        # Compiled into the cache once, and not by every worker.
        for job in {job.tracker.program_key: job for job in jobs if job.tracker.batch_size == 1}.values():
            load_tracker(job.run.resolve_spec(job.sequence.name), job.tracker.identity).prepare()
    with parallel.open_workers(config) as config:
        tasks = _group_jobs(jobs)
        if config.submit:
            tasks = [task for group in tasks for task in _split_group(group, config.worker_count)]
        delay = 0 if sys.stderr.isatty() else LOG_INTERVAL_SECONDS
        # Trials differ in length and some compile, so the time estimate averages all of them (smoothing=0).
        options = {"unit": "trial", "smoothing": 0, "miniters": 1, "delay": delay, "mininterval": delay}
        with contextlib.closing(parallel.flat_map_unordered(run_jobs, tasks, config)) as results:
            for task, (index, result) in tqdm(results, total=len(jobs), **options | progress_options):
                yield indices[id(task[index])], result
    logger.debug(f"computed {len(jobs)} trials in {time.perf_counter() - start_time:.1f} s")


def run_jobs(jobs: list[Job]) -> Iterator[tuple[int, TrialResult | InputError]]:
    """Tracks one list from `_group_jobs`, and yields the index and result of each job as it ends.

    The boxes are in the data set's coordinates.
    """
    get_tracker, batch_size = functools.cache(load_tracker), jobs[0].tracker.batch_size
    frame_ranges = [FrameRange(job.sequence, job.trial.start, job.trial.length) for job in jobs]
    with contextlib.closing(FrameCache(frame_ranges, batch_size)) as frame_cache:
        trial_inputs = (
            TrialInput(
                tracker=get_tracker(run.resolve_spec(sequence.name), tracker.identity),
                frames=frame_cache.read_frames(frame_range),
                box=np.array(trial.box) - sequence.origin,
                seed=(seed + trial.seed_offset) % 2**32,
                first_number=trial.start,
                error_note=f"{run.name} was on {sequence.name}, with seed {seed}",
            )
            for (run, seed, sequence, trial, tracker), frame_range in zip(jobs, frame_ranges, strict=True)
        )
        for index, result in run_trials(trial_inputs, batch_size):
            if isinstance(result, TrialResult):
                result = result._replace(boxes=result.boxes + jobs[index].sequence.origin)
            yield index, result


def load_tracker(spec: TrackerSpec, expected_identity: str) -> Tracker:
    """Returns a recent or new tracker of `spec`, and raises unless it has the `expected_identity`.

    A worker loads its code, loss and weights later than the command, and perhaps on another machine.
    """
    if (tracker := _recent_trackers.get((spec, expected_identity))) is not None:
        return tracker
    tracker, identity = _build_tracker(spec)
    if mismatch := hashing.find_mismatch(json.loads(identity), json.loads(expected_identity)):
        raise InputError(
            f"a worker's tracker differs from the command's ({mismatch}): "
            "give every worker the same files, restart any cluster and run again"
        )
    return tracker


def summarize_tracker(spec: TrackerSpec, batch_size: int | None) -> TrackerSummary:
    """Builds and validates the tracker of `spec`. A `batch_size` of None selects the device's default."""
    logger.debug(f"building {spec.name} with loss={spec.loss}, {spec.components} and {spec.config}")
    tracker, identity = _build_tracker(spec)
    return TrackerSummary(identity, tracker.program_key, batch_size or batching.choose_batch_size(tracker))


def _build_tracker(spec: TrackerSpec) -> tuple[Tracker, str]:
    """Also returns its identity as JSON, and keeps it, since building one can take half a second."""
    tracker = factory.build_tracker(spec, donate=True, use_disk_cache=True)
    assert tracker.get_identity
    identity = json.dumps(tracker.get_identity())
    _recent_trackers[spec, identity] = tracker
    for key in list(_recent_trackers)[:-MAX_LOADED_TRACKERS]:
        _recent_trackers.pop(key, None)
    return tracker, identity


def _group_jobs(jobs: list[Job]) -> list[list[Job]]:
    """Splits `jobs` into lists whose trackers fit in memory together, and can share a batch if they batch.

    Within a list, jobs that read the same frames are adjacent. The longest sequence comes first, so that
    short ones keep the batch and the workers busy at the end.
    """
    groups, tracker_indices = collections.defaultdict(list), collections.defaultdict[object, dict](dict)
    for job in jobs:
        identity, program_key, batch_size = job.tracker
        indices = tracker_indices[batch_key := program_key if batch_size > 1 else None]
        index = indices.setdefault(identity, len(indices))
        groups[batch_key, index // max(MAX_LOADED_TRACKERS, batch_size)].append(job)
    return [
        sorted(group, key=lambda job: (-len(job.sequence.ground_truth), job.sequence.name, job.trial.start))
        for group in groups.values()
    ]


def _split_group(jobs: list[Job], worker_count: int) -> list[list[Job]]:
    """Splits a list from `_group_jobs` into tasks for `worker_count` workers."""
    batch_size = jobs[0].tracker.batch_size
    frame_counts = [job.trial.length or len(job.sequence.ground_truth) - job.trial.start for job in jobs]
    max_frames = min(
        TASK_FRAMES_PER_SLOT * batch_size, sum(frame_counts) / (MIN_TASKS_PER_WORKER * worker_count)
    )
    tasks, task_frames = [jobs[:1]], frame_counts[0]
    for job, frame_count in zip(jobs[1:], frame_counts[1:], strict=True):
        # Without a batch to fill, a task gains only from the frames that its jobs share.
        is_unrelated = batch_size == 1 and job.sequence != tasks[-1][-1].sequence
        if is_unrelated or (task_frames >= max_frames and len(tasks[-1]) >= batch_size):
            tasks.append([])
            task_frames = 0
        tasks[-1].append(job)
        task_frames += frame_count
    return tasks
