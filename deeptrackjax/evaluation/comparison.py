"""Paired comparisons: variants run on the same clips, and each is scored against the first."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation import metrics, protocols, result_paths, runner, store
from deeptrackjax.evaluation.parallel import SERIAL, ParallelConfig
from deeptrackjax.evaluation.protocols import Trial
from deeptrackjax.evaluation.variants import Run
from deeptrackjax.io import datasets
from deeptrackjax.io.datasets import Sequence

CONFIDENCE_LEVEL = 0.95
MIN_SEQUENCES = 5  # With fewer, the variance is poorly estimated and the interval relies on normality.
MAX_LISTED_SEQUENCES = 100  # In an error message.


class ClipProtocol(NamedTuple):
    """The clips that every variant runs on."""

    clip_count: int  # Per sequence.
    clip_length: int  # In frames.
    seed_count: int = 1  # Per clip.


class VariantScores(NamedTuple):
    """The scores of one variant."""

    run: Run
    directory: Path
    aucs: np.ndarray  # `[sequences, clips]`, averaged over seeds.
    trained_fraction: float  # The fraction of frames on which the model was updated.
    fps: float


class PairedDifference(NamedTuple):
    """A variant's AUC minus the baseline's."""

    by_sequence: np.ndarray
    interval: tuple[float, float] | None  # For the mean. It is None with too few sequences.


class Comparison(NamedTuple):
    """The result of `run_comparison`. The first variant is the baseline."""

    protocol: ClipProtocol
    sequences: list[Sequence]
    scores: list[VariantScores]
    differences: list[PairedDifference]  # For the variants after the first.


def gather_sequences(roots: list[Path], names: list[str]) -> tuple[list[Sequence], list[str]]:
    """Returns the sequences under `roots`, limited to any `names`, and a note on any duplicates.

    Of sequences with the same name, only the first is kept. Benchmarks share videos, and counting one twice
    would narrow the confidence interval.
    """
    available = [sequence for root in dict.fromkeys(roots) for sequence in datasets.find_sequences(root)]
    for name in names:
        if not any(datasets.matches_name(sequence, name) for sequence in available):
            available_names = ", ".join(sequence.name for sequence in available[:MAX_LISTED_SEQUENCES])
            raise InputError(f"there is no sequence {name}; there are {available_names}")
    sequences, duplicates = dict[str, Sequence](), []
    for sequence in available:
        if not names or any(datasets.matches_name(sequence, name) for name in names):
            sequence.read_frames()  # Raises for an incomplete sequence, before any work.
            if sequences.setdefault(sequence.name.casefold(), sequence) is not sequence:
                duplicates.append(sequence.name)
    note = f"Taken only from the first data set that has them: {', '.join(duplicates)}."
    return list(sequences.values()), [note] if duplicates else []


def run_comparison(
    runs: list[Run],
    sequences: list[Sequence],
    protocol: ClipProtocol,
    results_directory: Path,
    parallel_config: ParallelConfig = SERIAL,
) -> Comparison:
    """Scores every variant on the same clips, and computes only the results that are not stored yet.

    Args:
        runs: The variants. The first is the baseline.
        sequences: The sequences to cut clips from.
        protocol: The number and length of the clips.
        results_directory: The result store. Each run's directory is named after a hash of its identity.
        parallel_config: Where to compute the clips.
    """
    clips = {
        sequence: protocols.make_clip_trials(sequence, protocol.clip_count, protocol.clip_length)
        for sequence in sequences
    }
    directories = runner.run_missing_trials(
        runs, clips, results_directory, protocol.seed_count, parallel_config, name_by_hash=True
    )

    def score_clip(run_directory: Path, seed: int, sequence: Sequence, clip: Trial) -> list[float]:
        result = store.read_result(
            result_paths.get_result_directory(run_directory, seed, clip.name), sequence
        )
        auc = metrics.METRICS["auc"](compute_clip_errors(result.boxes, sequence, clip))
        return [auc, result.trained[1:].mean(), result.seconds[1:].mean()]

    def score_run(run: Run, directory: Path) -> VariantScores:
        values = [
            [[score_clip(directory, seed, sequence, clip) for clip in clips[sequence]] for sequence in clips]
            for seed in range(run.seed, run.seed + protocol.seed_count)
        ]
        aucs, trained_fractions, seconds = np.moveaxis(np.mean(values, axis=0), -1, 0)
        return VariantScores(run, directory, aucs, trained_fractions.mean(), 1 / seconds.mean())

    scores = list(map(score_run, runs, directories))
    aucs = np.array([variant.aucs for variant in scores])
    return Comparison(protocol, sequences, scores, compute_paired_differences(aucs))


def compute_clip_errors(boxes: np.ndarray, sequence: Sequence, clip: Trial) -> metrics.Errors:
    """Returns the errors of the `boxes` of a `clip` of `sequence`, on its visible frames after the first."""
    frames = slice(clip.start, clip.start + len(boxes))
    is_scored = sequence.is_visible[frames] & (np.arange(len(boxes)) > 0)
    return metrics.compute_errors(boxes, sequence.ground_truth[frames]).select(is_scored)


def compute_paired_differences(
    aucs: np.ndarray, min_sequence_count: int = MIN_SEQUENCES
) -> list[PairedDifference]:
    """Returns each later variant's difference from the first, for `[variants, sequences, repeats]` scores.

    Each interval is Student's t interval for the mean over sequences. With the Bonferroni correction, all of
    them hold simultaneously with probability `CONFIDENCE_LEVEL`. With fewer than `min_sequence_count`
    sequences there is no interval.

    Between equal variants the differences are symmetric about 0, so heavy tails only make the interval
    conservative. A percentile bootstrap is too narrow with few sequences.
    """
    differences = (aucs[1:] - aucs[0]).mean(axis=2)
    comparison_count, sequence_count = differences.shape
    if sequence_count < min_sequence_count or not comparison_count:
        return [PairedDifference(values, None) for values in differences]
    quantile = special.stdtrit(sequence_count - 1, 1 - (1 - CONFIDENCE_LEVEL) / (2 * comparison_count))
    margins = quantile * differences.std(axis=1, ddof=1) / sequence_count**0.5
    return [
        PairedDifference(values, (float(values.mean() - margin), float(values.mean() + margin)))
        for values, margin in zip(differences, margins, strict=True)
    ]
