"""Searches a space on some sequences with Optuna, and compares the winner with the defaults on the others.

In this module a trial is Optuna's: one point of the space. Each start of a tracker is called a clip.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import optuna
from optuna.trial import TrialState

from deeptrackjax.core import hashing
from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation import comparison, metrics, parallel, protocols, runner, store
from deeptrackjax.evaluation.comparison import ClipProtocol, PairedDifference
from deeptrackjax.evaluation.parallel import ParallelConfig
from deeptrackjax.evaluation.runner import Job, TrackerSummary
from deeptrackjax.evaluation.search_space import Point, SearchSpace
from deeptrackjax.evaluation.variants import Run
from deeptrackjax.io import output_files
from deeptrackjax.io.datasets import Sequence

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.json"
CHECKPOINT_INTERVAL_SECONDS = 5
DEFAULT_HOLDOUT = 1 / 3
MIN_HELD_OUT_SEQUENCES = 2  # A t interval needs one degree of freedom.
MIN_STAGE_CLIPS = 8  # The mean of fewer paired differences is mostly noise.
MIN_STAGE_COUNT = 3  # A search that would have fewer stages gets one more, with half as many clips.
# The trials of a group share their decoded frames, but cannot learn from each other. Later groups are larger.
GROUP_SIZES = (4, 4, 4, 4, 8)
MIN_RANDOM_TRIALS = 8

logger = logging.getLogger(__name__)


class Split(NamedTuple):
    """The sequences that choose the winner, and those that measure it."""

    search: list[Sequence]
    held_out: list[Sequence]


@dataclasses.dataclass
class SearchTrial:
    """One point of the space, and its scores so far."""

    number: int
    point: Point | None  # None for the defaults, which are trial 0.
    # By clip name, on each side of the split. A clip on which the tracker diverged has None, and scores 0.
    aucs: dict[str, float | None] = dataclasses.field(default_factory=dict)
    held_out_aucs: dict[str, float | None] = dataclasses.field(default_factory=dict)
    error: str | None = None  # Why the trial failed in the search.


class Tuning(NamedTuple):
    """The result of `run_tuning`."""

    space: SearchSpace
    split: Split
    protocol: ClipProtocol
    trials: list[SearchTrial]
    winner: SearchTrial
    difference: PairedDifference  # From the defaults, on the held-out sequences.


def split_sequences(sequences: list[Sequence], holdout: float | None) -> Split:
    """Holds out about the fraction `holdout` of `sequences`, with all targets of a video on one side.

    The split depends only on names, so searches with other losses or seeds hold out the same sequences.
    """
    count = max(round((holdout or DEFAULT_HOLDOUT) * len(sequences)), MIN_HELD_OUT_SEQUENCES)
    if holdout is None and len(sequences) >= 2 * comparison.MIN_SEQUENCES:
        count = max(count, comparison.MIN_SEQUENCES)
    ordered = sorted(sequences, key=lambda item: (hashing.hash_json(item.directory.name), item.name))
    videos = [list(group) for _, group in itertools.groupby(ordered, lambda item: item.directory.name)]
    held_out = list[Sequence]()
    while len(videos) > 1 and len(held_out) < count:
        held_out += videos.pop()
    if len(held_out) < MIN_HELD_OUT_SEQUENCES:
        raise InputError(
            f"tune needs at least {MIN_HELD_OUT_SEQUENCES + 1} videos or scenes, since it holds some out, "
            f"but got {len({item.directory for item in sequences})}"
        )
    return Split(ordered[: -len(held_out)], sorted(held_out, key=lambda item: item.name))


def compute_change(trial: SearchTrial, defaults: SearchTrial, clip_names: list[str] | None = None) -> float:
    """Returns the mean of a trial's AUC minus that of the `defaults`, by default over all of its clips."""
    names = clip_names or sorted(trial.aucs)
    return float(np.mean([(trial.aucs[name] or 0) - (defaults.aucs[name] or 0) for name in names]))


def get_status(trial: SearchTrial, defaults: SearchTrial) -> str:
    """Returns "failed", "pruned", or "complete" if the trial has run on every clip of the search."""
    return "failed" if trial.error else "pruned" if len(trial.aucs) < len(defaults.aucs) else "complete"


def run_tuning(
    space: SearchSpace,
    split: Split,
    protocol: ClipProtocol,
    directory: Path,
    parallel_config: ParallelConfig,
    trial_count: int,
    timeout: float | None = None,
) -> Tuning:
    """Runs or resumes the search in `directory`, and then the comparison on the held-out sequences.

    Args:
        space: The run to start from, and what to vary.
        split: The sequences.
        protocol: The clips of each sequence.
        directory: The directory of the checkpoint.
        parallel_config: Where to compute the clips.
        trial_count: The number of trials, including the defaults and those of earlier runs.
        timeout: The seconds after which no further stage starts.
    """
    deadline = time.monotonic() + (timeout or math.inf)
    with _lock_directory(directory), _silence_optuna(), parallel.open_workers(parallel_config) as config:
        search = _Search(space, split, protocol, directory / CHECKPOINT_FILE, config)
        search.run_trials(trial_count, deadline)
        winner = search.find_winner()
        return Tuning(space, split, protocol, search.trials, winner, search.compare_with_defaults(winner))


class _Search:
    """The trials of a search.

    Only their points and scores are stored. A resumed search replays those through a new Optuna study, and so
    continues as if it had not been interrupted.
    """

    def __init__(
        self, space: SearchSpace, split: Split, protocol: ClipProtocol, path: Path, config: ParallelConfig
    ) -> None:
        self._space, self._path, self._config = space, path, config
        clips = {
            sequence: protocols.make_clip_trials(sequence, protocol.clip_count, protocol.clip_length)
            for sequence in (*split.search, *split.held_out)
        }
        self._clips = {
            f"{sequence.name}/{index}": (sequence, clip)
            for sequence in clips
            for index, clip in enumerate(clips[sequence])
        }
        indices = range(protocol.clip_count)
        self._held_out_names = [
            [f"{sequence.name}/{index}" for index in indices] for sequence in split.held_out
        ]
        # One clip of every sequence comes before a second clip of any, so an early stage has many sequences.
        names = [f"{sequence.name}/{index}" for index in indices for sequence in split.search]
        stage_count = (len(names) // MIN_STAGE_CLIPS).bit_length()
        stage_count += stage_count < MIN_STAGE_COUNT
        self._stages = [names[: len(names) >> shift] for shift in reversed(range(stage_count))]
        self._trackers: dict[int, tuple[Run, TrackerSummary]] = {}  # By trial number.
        self.trials, self._default_point = [SearchTrial(0, None)], space.get_default_point()
        summary = self._get_tracker(self.trials[0])[1]
        self._slot_count = config.worker_count * summary.batch_size
        self._identity = {
            "format_version": FORMAT_VERSION,
            "space": {item.name: json.dumps(item.make_record()) for item in space.dimensions},
            "seed": space.run.seed,
            "clips": protocol.clip_count,
            "frames": protocol.clip_length,
            "sequences_sha256": hashing.hash_json(sorted(sequence.name for sequence in clips)),
            "holdout_sha256": hashing.hash_json([sequence.name for sequence in split.held_out]),
            "data_sha256": hashing.hash_json([_hash_sequence(*item) for item in clips.items()]),
            **json.loads(summary.identity),
            # A user's function may have a branch that the defaults do not take.
            "user_code_sha256": hashing.hash_json(list(map(_hash_user_code, space.make_extreme_runs()))),
        }
        self._save_time = time.monotonic()
        if path.exists():
            self._load_checkpoint()

    def run_trials(self, trial_count: int, deadline: float) -> None:
        """Runs groups of trials until there are `trial_count`, or `time.monotonic` has passed `deadline`."""
        space, default_point = self._space, self._default_point
        self._score_trials(self.trials[:1], self._stages[-1], "defaults")
        distributions: dict[str, Any] = {item.name: item.distribution for item in space.dimensions}
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
        study = optuna.create_study(direction="maximize", pruner=pruner)
        if default_point:
            study.add_trial(optuna.create_trial(params=default_point, distributions=distributions, value=0))
        points = [default_point, *(trial.point for trial in self.trials[1:])]
        if grid := space.list_grid(trial_count - (default_point is None)):
            points += [point for point in grid if point not in points]
        trial_count = len(points) if grid else max(trial_count, len(points))
        min_group_size = math.ceil(2 * self._slot_count / len(self._stages[0]))  # To keep every slot busy.
        start, group_sizes = 1, itertools.chain(GROUP_SIZES, itertools.repeat(GROUP_SIZES[-1]))
        # The first group has no deadline, so that some trial is complete.
        while start < trial_count and (start == 1 or time.monotonic() < deadline):
            end, group = min(start + max(next(group_sizes), min_group_size), trial_count), []
            for number in range(start, end):
                if number < len(points):
                    study.enqueue_trial(points[number] or {})
                study.sampler = _make_sampler([space.run.seed, number], len(distributions))
                proposal = study.ask(distributions)
                if number == len(self.trials):
                    self.trials.append(SearchTrial(number, proposal.params))
                group.append((self.trials[number], proposal))
            self._run_group(
                study, group, f"{end} of {trial_count} trials", deadline if start > 1 else math.inf
            )
            start = end

    def find_winner(self) -> SearchTrial:
        """Returns the complete trial with the largest change. The earliest wins a tie."""
        defaults, *others = self.trials
        if others and all(trial.error for trial in others):
            values = format_values(self._space.get_values(others[0].point))
            raise InputError(f"every trial failed, the first with {values}: {others[0].error}")
        return self._find_best_trial() or defaults

    def compare_with_defaults(self, winner: SearchTrial) -> PairedDifference:
        """Runs `winner` and the defaults on the held-out sequences, and returns their difference."""
        # Earlier winners of an extended search are arms too, so that the Bonferroni correction counts them.
        earlier_winners = [trial for trial in self.trials[1:] if trial.held_out_aucs and trial is not winner]
        arms = [self.trials[0], *earlier_winners, winner]
        clip_names = list(itertools.chain(*self._held_out_names))
        self._score_trials(arms if winner.number else arms[:-1], clip_names, "held out", is_held_out=True)
        aucs = [
            [[arm.held_out_aucs[name] or 0 for name in names] for names in self._held_out_names]
            for arm in arms
        ]
        return comparison.compute_paired_differences(np.array(aucs), MIN_HELD_OUT_SEQUENCES)[-1]

    def _save_checkpoint(self) -> None:
        record = {"identity": self._identity, "trials": [vars(trial) for trial in self.trials]}
        output_files.write_text(self._path, json.dumps(record) + "\n")
        self._save_time = time.monotonic()

    def _load_checkpoint(self) -> None:
        try:
            record = json.loads(self._path.read_bytes())
            mismatch = hashing.find_mismatch(record["identity"], self._identity)
            self.trials = [SearchTrial(**trial) for trial in record["trials"]]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._path} is not a checkpoint of tune: choose another output directory"
            ) from error
        if mismatch:
            raise InputError(
                f"{self._path.parent} holds a search with {mismatch}: choose another output directory"
            )

    def _find_best_trial(self) -> SearchTrial | None:
        defaults = self.trials[0]
        candidates = self.trials if self._default_point else self.trials[1:]
        complete = [trial for trial in candidates if get_status(trial, defaults) == "complete"]
        return max(complete, key=lambda trial: compute_change(trial, defaults), default=None)

    def _run_group(
        self, study: optuna.Study, group: list[tuple[SearchTrial, optuna.Trial]], title: str, deadline: float
    ) -> None:
        """Runs the trials of `group` together, stage by stage, until each is pruned or complete."""
        clip_count = 0
        for index, clip_names in enumerate(self._stages):
            if time.monotonic() < deadline:
                trials = [trial for trial, _ in group]
                clip_count += self._score_trials(trials, clip_names, f"{title}, stage {index + 1}")
            survivors = []
            for trial, proposal in group:
                if any(trial.aucs.get(name) is None for name in clip_names):
                    # The sampler ignores a failed trial, but learns to avoid a pruned one.
                    study.tell(proposal, state=TrialState.PRUNED)
                    continue
                proposal.report(change := compute_change(trial, self.trials[0], clip_names), 2**index)
                if clip_names is self._stages[-1]:
                    study.tell(proposal, change)
                elif proposal.should_prune():
                    study.tell(proposal, state=TrialState.PRUNED)
                else:
                    survivors.append((trial, proposal))
            group = survivors
        self._trackers.clear()
        if clip_count and (best := self._find_best_trial()):
            change = compute_change(best, self.trials[0])
            values = format_values(self._space.get_values(best.point))
            logger.info(f"{title}: the best so far is {change:+.3f} on the search's clips, with {values}")

    def _score_trials(
        self, trials: list[SearchTrial], clip_names: list[str], title: str, is_held_out: bool = False
    ) -> int:
        """Computes the AUCs that `trials` lack on `clip_names`, and returns their number."""
        jobs, destinations = [], []
        for trial in trials:
            if not is_held_out:
                self._copy_known_scores(trial, clip_names)
            aucs = trial.held_out_aucs if is_held_out else trial.aucs
            missing_names = [name for name in clip_names if name not in aucs]
            if not missing_names or (trial.error and trial.number):  # The defaults need every clip.
                continue
            try:
                run, summary = self._get_tracker(trial)
            except InputError as error:
                trial.error = str(error)
                continue
            jobs += [Job(run, run.seed, *self._clips[name], summary) for name in missing_names]
            destinations += [(trial, aucs, name) for name in missing_names]
        if not jobs:
            return 0
        results = runner.compute_jobs(jobs, self._config, desc=title, unit="clip", leave=False)
        try:
            for index, result in results:
                (trial, aucs, name), job = destinations[index], jobs[index]
                if isinstance(result, InputError):
                    aucs[name] = None
                    if not (is_held_out or trial.error):
                        trial.error = f"{result}, in {job.sequence.name}"
                else:
                    errors = comparison.compute_clip_errors(result.boxes, job.sequence, job.trial)
                    aucs[name] = float(metrics.METRICS["auc"](errors))
                if time.monotonic() > self._save_time + CHECKPOINT_INTERVAL_SECONDS:
                    self._save_checkpoint()
        finally:
            results.close()
            if self.trials[0].aucs:  # A search without any score does not reserve its directory.
                self._save_checkpoint()
        return len(jobs)

    def _copy_known_scores(self, trial: SearchTrial, clip_names: list[str]) -> None:
        """With choices or integers, the sampler may repeat the point of an earlier trial."""
        for other in self.trials[: trial.number]:
            if (other.point or self._default_point) == trial.point:
                trial.aucs |= {name: other.aucs[name] for name in clip_names if name in other.aucs}
                trial.error = trial.error or other.error

    def _get_tracker(self, trial: SearchTrial) -> tuple[Run, TrackerSummary]:
        if trial.number not in self._trackers:
            run = self._space.make_run(f"trial {trial.number}", trial.point)
            summary = runner.summarize_tracker(run.resolve_spec(), self._config.batch_size)
            self._trackers[trial.number] = run, summary
        return self._trackers[trial.number]


def format_values(values: dict[str, Any]) -> str:
    """Returns text like "gamma=1.234, steps=8"."""
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
    )


def _make_sampler(seeds: list[int], dimension_count: int) -> optuna.samplers.TPESampler:
    """Each trial has its own seed, so that a resumed search does not repeat the first random points."""
    return optuna.samplers.TPESampler(
        n_startup_trials=max(MIN_RANDOM_TRIALS, 2 * dimension_count),
        multivariate=True,
        constant_liar=True,
        seed=int(np.random.SeedSequence(seeds).generate_state(1)[0]),
    )


def _hash_sequence(sequence: Sequence, clips: list[protocols.Trial]) -> list[str]:
    """Includes the ground truth, since the checkpoint holds scores and not boxes."""
    frames_hash = store.hash_frames(sequence)
    labels_hash = hashing.hash_json([sequence.ground_truth.tolist(), sequence.is_visible.tolist()])
    return [labels_hash, *(store.hash_inputs(frames_hash, clip) for clip in clips)]


def _hash_user_code(run: Run) -> list[str] | None:
    """Returns None if a function fails validation for the values of `run`."""
    with contextlib.suppress(InputError):
        identity = json.loads(runner.summarize_tracker(run.resolve_spec(), 1).identity)
        return [value for name, value in identity.items() if name.endswith(hashing.HASH_SUFFIX)]
    return None


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"{directory} is in use by another search: give one search more workers") from error
    with lock:
        yield


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
