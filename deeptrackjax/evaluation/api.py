"""`evaluate`, `compare` and `tune`: the functions that the commands of those names call."""

import contextlib
import math
import numbers
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.specs import COMPONENT_NAMES, TrackerSpec
from deeptrackjax.evaluation import comparison, runner, scoring, variants
from deeptrackjax.evaluation.comparison import ClipProtocol
from deeptrackjax.evaluation.parallel import ParallelConfig
from deeptrackjax.evaluation.scenes import write_scenes
from deeptrackjax.evaluation.variants import Run
from deeptrackjax.io.datasets import Sequence, find_sequences
from deeptrackjax.tracking import registry

PathLike = str | os.PathLike
PROTOCOLS = ("ope", "tre", "sre")
INTEGER_LIMITS = {
    "trials": (2, 10_000),
    "clips": (1, 1000),
    "frames": (2, 100_000),
    "scenes": (1, 1000),
    "seed": (0, 2**32 - 1),
    "seeds": (1, 1000),
    "workers": (1, 1024),
    "batch": (1, 256),
}


class Result(dict[str, Any]):
    """A dictionary of results, which `print` shows as a summary."""

    def __init__(self, record: Mapping[str, Any], summary: str) -> None:
        super().__init__(record)
        self._summary = summary

    def __str__(self) -> str:
        return self._summary


class _ClipSource(NamedTuple):
    """The sequences of a comparison or a search, and the clips that are cut from them."""

    sequences: list[Sequence]
    protocol: ClipProtocol
    description: str
    notes: list[str]


def evaluate(
    dataset: PathLike,
    *,
    tracker: str | TrackerSpec = registry.DEFAULT_TRACKER,
    loss: str | Loss | None = None,
    weights: PathLike | None = None,
    preset: str | None = None,
    sequences: Collection[str] = (),
    protocol: str = "ope",
    seeds: int = 1,
    workers: int = 1,
    scheduler: str | None = None,
    batch: int | None = None,
    out: PathLike | None = None,
    name: str | None = None,
    **settings: object,
) -> Result:
    """Runs a tracker on the whole sequences of a data set, and returns its scores.

    The result is the run's entry in the scores.json of `report`: "auc", "precision20", "fps" and others, and
    under "sequences" each sequence's scores. "directory" holds the boxes, and is None without `out`.
    Sequences without ground truth, such as GOT-10k's test split, are tracked but not scored.

    Args:
        dataset: A directory in the layout of OTB, VOT, GOT-10k or LaSOT.
        tracker: The `name` argument of `make_tracker`.
        loss: As for `make_tracker`.
        weights: As for `make_tracker`.
        preset: As for `make_tracker`.
        sequences: The names of the sequences to use; by default all.
        protocol: "ope" for one pass, or "tre" or "sre" for temporal or spatial robustness.
        seeds: The number of seeds to repeat each trial with.
        workers: The number of local worker processes. With more than one, a script must call this function
            under `if __name__ == "__main__":`.
        scheduler: The address of a Dask scheduler, in place of `workers`.
        batch: The number of trials in each compiled call; by default 1 on a CPU, and up to 64 on a GPU.
        out: The results directory, from which a later call resumes. By default nothing is kept.
        name: The run's subdirectory of `out`; by default the tracker's name and any preset's.
        **settings: The tracker's settings, `optimizer` and `likelihood`, as for `make_tracker`.
    """
    _check_integers(seeds=seeds, workers=workers, batch=batch)
    if protocol not in PROTOCOLS:
        raise InputError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
    name = name or "-".join(filter(None, [registry.find_spec(tracker).name, preset]))
    run = variants.make_variant(
        Run(name, tracker), name, preset=preset, weights=_convert_path(weights), loss=loss, settings=settings
    )
    selected = find_sequences(Path(dataset).absolute(), _list_values(sequences or ()))
    with _open_directory(out) as directory:
        config = ParallelConfig(workers, scheduler, batch)
        (run_directory,) = runner.evaluate_runs([run], selected, directory, seeds, protocol, config)
        record: dict[str, Any] = {"directory": None if out is None else str(run_directory)}
        summary = f"{record['directory'] or name} has results for {len(selected)} sequences"
        if labeled := [sequence for sequence in selected if len(sequence.ground_truth) > 1]:
            record |= scoring.summarize_run(scoring.score_run(run_directory, labeled, protocol, range(seeds)))
            summary += f", with an AUC of {record['auc']:.3f}"
    return Result(record, summary)


def compare(
    datasets: PathLike | Collection[PathLike] = (),
    *,
    tracker: str | TrackerSpec | list[str | TrackerSpec] = registry.DEFAULT_TRACKER,
    loss: str | Loss | list[str | Loss | None] | None = None,
    weights: PathLike | list[PathLike | None] | None = None,
    preset: str | list[str | None] | None = None,
    vary: Mapping[str, Iterable[object]] | None = None,
    sequences: Collection[str] = (),
    clips: int | None = None,
    frames: int = 50,
    scenes: int = 24,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    batch: int | None = None,
    out: PathLike | None = None,
    **settings: object,
) -> Result:
    """Runs variants on the same short clips, and returns each one's change in AUC from the first.

    `tracker`, `loss`, `weights`, `preset`, `optimizer` and `likelihood` each take a value as for
    `make_tracker`, or a list, in which None is the default. Each combination is a variant, and a single one
    is compared with the default.

    The result has the entries of comparison.json. Each of its "arms" has a "name", an "auc" and a "verdict".
    All but the first have a "change", and its confidence interval from "low" to "high".

    Args:
        datasets: One or more data sets' directories. With none, scenes are generated.
        tracker: One or more trackers.
        loss: One or more losses.
        weights: One or more sets of weights.
        preset: One or more presets.
        vary: The values to try for each of some settings, functions' arguments or "seed", such as
            `{"rate": [0.02, 0.08]}`.
        sequences: The names of the sequences to use; by default all.
        clips: The number of clips per sequence; by default 4, or 1 of a generated scene.
        frames: The length of a clip.
        scenes: The number of scenes to generate if there are no `datasets`.
        seed: The random seed.
        workers: As for `evaluate`.
        scheduler: As for `evaluate`.
        batch: As for `evaluate`.
        out: The directory for the table, the figure and the stored runs. By default nothing is kept.
        **settings: `optimizer`, `likelihood`, and settings for every variant.
    """
    from deeptrackjax.evaluation import comparison_report, tables  # They import Matplotlib and pandas.

    _check_integers(clips=clips, frames=frames, scenes=scenes, seed=seed, workers=workers, batch=batch)
    trackers = _list_values(tracker) or [registry.DEFAULT_TRACKER]
    setting_names = vars(registry.find_spec(trackers[0]).config)
    components = {
        name: _list_values(settings.pop(name, None)) for name in COMPONENT_NAMES if name not in setting_names
    }
    sweeps = [variants.make_sweep(name, values) for name, values in (vary or {}).items()]
    paths = list(map(_convert_path, _list_values(weights)))
    runs = variants.build_variants(
        trackers, _list_values(preset), paths, _list_values(loss), settings, sweeps, int(seed), components
    )
    with _open_directory(out) as directory:
        comparison_report.check_outputs(stem := directory / "comparison")
        source = _gather_clips(datasets, sequences, clips, frames, scenes, directory)
        config = ParallelConfig(workers, scheduler, batch)
        result = comparison.run_comparison(
            runs, source.sequences, source.protocol, directory / "runs", config
        )
        tracker_names = ", ".join(dict.fromkeys(run.resolve_spec().name for run in runs))
        record = comparison_report.make_record(
            result, f"{tracker_names} on {source.description}", source.notes
        )
        table = comparison_report.make_table(record)
        if out is not None:
            comparison_report.write_comparison(result, record, stem)
            tables.write_table(table, stem)
    return Result(record, tables.format_markdown(table))


def tune(
    datasets: PathLike | Collection[PathLike] = (),
    *,
    space: Mapping[str, tuple | list | str],
    tracker: str | TrackerSpec = registry.DEFAULT_TRACKER,
    loss: str | Loss | None = None,
    weights: PathLike | None = None,
    preset: str | None = None,
    trials: int = 20,
    holdout: float | None = None,
    timeout: float | None = None,
    sequences: Collection[str] = (),
    clips: int | None = None,
    frames: int = 50,
    scenes: int = 24,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    batch: int | None = None,
    out: PathLike | None = None,
    **settings: object,
) -> Result:
    """Searches `space` for the highest AUC, and measures the winner's gain on held-out sequences.

    The result has the entries of tuning.json: "best" has the chosen values by name, "change" their gain in
    AUC over the defaults, and "low" and "high" its confidence interval. The defaults are the tracker that the
    other arguments select. Arguments that are not listed here are as for `compare`, with one value each.

    Args:
        space: By the name of a setting, or of an argument of the loss, optimizer or likelihood: a tuple
            `(low, high)`, which may end with "log" or "int", or a list of choices.
        trials: The number of trials. The first has the defaults.
        holdout: The fraction of sequences to hold out; by default a third, and at least five of ten or more.
        timeout: The seconds after which the search starts no further stage.
        out: The directory for tuning.json, the figures and the checkpoint. By default nothing is kept.
    """
    from deeptrackjax.evaluation import search_space, tuning, tuning_report  # They import Optuna.

    _check_integers(
        trials=trials, clips=clips, frames=frames, scenes=scenes, seed=seed, workers=workers, batch=batch
    )
    for name, value, maximum in ("holdout", holdout, 1), ("timeout", timeout, math.inf):
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < maximum):
            raise InputError(f"{name} must be above 0 and below {maximum}, not {value!r}")
    run = variants.make_variant(
        Run("", tracker, seed=int(seed)),
        "",
        preset=preset,
        weights=_convert_path(weights),
        loss=loss,
        settings=settings,
    )
    valid_space = search_space.make_space(run, space)
    with _open_directory(out) as directory:
        tuning_report.check_outputs(directory)
        source = _gather_clips(datasets, sequences, clips, frames, scenes, directory)
        split, config = (
            tuning.split_sequences(source.sequences, holdout),
            ParallelConfig(workers, scheduler, batch),
        )
        search = tuning.run_tuning(valid_space, split, source.protocol, directory, config, trials, timeout)
        record = tuning_report.make_record(
            search, f"{run.resolve_spec().name} on {source.description}", source.notes
        )
        if out is not None:
            tuning_report.write_tuning(record, directory)
    return Result(record, tuning_report.format_summary(record))


def _check_integers(**values: int | None) -> None:
    for name, value in values.items():
        minimum, maximum = INTEGER_LIMITS[name]
        is_default = value is None and name in ("clips", "batch")
        if not (is_default or (isinstance(value, numbers.Integral) and minimum <= value <= maximum)):
            raise InputError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")


def _list_values(value: Any) -> list[Any]:
    """Returns the items of a collection, or else a list of `value`. An Optax optimizer is a named tuple."""
    is_collection = isinstance(value, Iterable) and not (isinstance(value, str) or hasattr(value, "_fields"))
    return list(value) if is_collection else [value]


def _convert_path(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


@contextlib.contextmanager
def _open_directory(out: PathLike | None) -> Iterator[Path]:
    """Yields `out`, or a temporary directory if it is None."""
    with tempfile.TemporaryDirectory() if out is None else contextlib.nullcontext(out) as directory:
        yield Path(directory)


def _gather_clips(
    datasets: PathLike | Collection[PathLike],
    names: Collection[str],
    clip_count: int | None,
    clip_length: int,
    scene_count: int,
    directory: Path,
) -> _ClipSource:
    """Finds the sequences of `datasets`. If there are none, it generates scenes in `directory`."""
    roots = [Path(root).absolute() for root in _list_values(datasets or ())]
    protocol = ClipProtocol(int(clip_count or (4 if roots else 1)), int(clip_length))
    if roots:
        sequences, notes = comparison.gather_sequences(roots, _list_values(names or ()))
        return _ClipSource(sequences, protocol, ", ".join(root.name for root in roots), notes)
    if names:
        raise InputError("--sequences needs a DATASET")
    sequences = write_scenes(directory.absolute() / f"scenes{clip_length}", scene_count, clip_length)
    note = "These scenes are generated. Confirm the result on real footage, by giving a DATASET."
    return _ClipSource(sequences, protocol, "generated scenes", [note])
