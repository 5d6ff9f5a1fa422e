"""The flags that the experiment binaries share, and the library calls that those flags configure."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from deeptrackjax.cli import compare, evaluate, process
from deeptrackjax.cli.flags import COMPONENT_HELP, Parser
from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation import comparison, comparison_report, runner, scoring, tables
from deeptrackjax.evaluation.parallel import ParallelConfig
from deeptrackjax.evaluation.scoring import RunScores
from deeptrackjax.evaluation.tables import ResultTable
from deeptrackjax.evaluation.variants import Run, make_variant
from deeptrackjax.io import datasets, otb
from deeptrackjax.io.datasets import Sequence
from deeptrackjax.tracking import registry


class Options(NamedTuple):
    """An experiment's parsed flags."""

    runs: list[Run]
    sequences: list[Sequence]
    notes: list[str]  # On any requested sequences that the data set lacks.
    seed_count: int
    clip_protocol: comparison.ClipProtocol | None  # None if the experiment tracks whole sequences.
    results_directory: Path
    other_results_directories: list[Path]
    output_directory: Path
    parallel_config: ParallelConfig


def make_parser(usage: str | None, *positional_names: str) -> Parser:
    """Configures JAX, and returns a `Parser` with the flag --out."""
    process.configure_jax()
    parser = Parser(usage, *positional_names)
    parser.add_flag("string", "out", "tables", "The output directory for tables and figures.")
    return parser


def parse_options(
    arguments: list[str],
    usage: str | None,
    runs: list[Run],
    sequence_names: Collection[str],
    seed_count: int = 1,
    use_clips: bool = False,
) -> Options:
    """Parses the flags of an experiment that stores its runs.

    Args:
        arguments: The command line.
        usage: The text that `--help` begins with.
        runs: The experiment's runs. The first is the baseline that flags add variants of.
        sequence_names: The default of --sequences.
        seed_count: The default of --seeds.
        use_clips: Whether the experiment compares its runs on clips, and so takes --clips and --frames.
    """
    parser = make_parser(usage, "OTB")
    parser.add_flag("string", "results", "results", "The directory of stored runs, which experiments share.")
    parser.add_flag("multi_string", "others", [], "A directory of other trackers' results to include.")
    parser.add_flag("list", "sequences", list(sequence_names), "The sequences to use; all if it is empty.")
    evaluate.add_seeds_flag(parser, seed_count)
    parser.add_flag("integer", "first_seed", 0, "The first of the seeds.", lower_bound=0, upper_bound=10**6)
    if use_clips:
        compare.add_clip_flags(parser)
    parser.add_flag("list", "runs", [run.name for run in runs], "The experiment's runs to include.")
    parser.add_flag("string", "tracker", None, "Adds a run of this tracker: a built-in name or module:name.")
    parser.add_flag("string", "preset", None, "The preset of the added run, by default a copy of the first.")
    parser.add_flag("string", "weights", None, "The weights of the added run.")
    parser.add_flag("boolean", "every_run", False, "Apply the preset, weights and settings to every run.")
    parser.add_flag("multi_string", "loss", [], "Repeats the added run, or else the first, with this loss.")
    parser.add_parallel_flags()
    parser.parse_known_flags(arguments)
    values = parser.values
    if values.tracker or runs:
        tracker = str(values.tracker or runs[0].tracker)
        for name in COMPONENT_HELP:
            if name not in vars(registry.find_spec(tracker).config):
                parser.add_flag("multi_string", name, [], f"Repeats that run with this {name}.")
        parser.add_tracker_setting_flags(tracker, values.preset)
    (dataset,) = parser.parse_arguments(arguments)
    if use_clips and values.others:
        raise InputError(
            "--others holds whole sequences, but this experiment runs clips: use report for those"
        )
    return Options(
        [dataclasses.replace(run, seed=values.first_seed) for run in _select_runs(parser, runs)],
        *find_sequences(Path(dataset).absolute(), values.sequences),
        seed_count=values.seeds,
        clip_protocol=comparison.ClipProtocol(values.clips, values.frames, values.seeds)
        if use_clips
        else None,
        results_directory=Path(values.results),
        other_results_directories=list(map(Path, values.others)),
        output_directory=make_output_directory(parser),
        parallel_config=parser.get_parallel_config(),
    )


def make_output_directory(parser: Parser) -> Path:
    """Creates and returns the directory of --out."""
    directory = Path(parser.values.out)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def find_sequences(dataset: Path, names: list[str]) -> tuple[list[Sequence], list[str]]:
    """Returns those of `names` that `dataset` has, and a note on the rest. No `names` selects all."""
    available = datasets.find_sequences(dataset)
    if not names:
        return available, []
    matches = {name: [s for s in available if datasets.matches_name(s, name)] for name in names}
    missing = [name for name in matches if not matches[name]]
    if len(missing) == len(matches):
        hint = otb.format_download_hint(dataset, missing)
        raise InputError(f"{dataset} has none of {', '.join(missing)}; {hint}")
    sequences = dict.fromkeys(sequence for group in matches.values() for sequence in group)
    return list(sequences), [f"Missing, and left out of every mean: {', '.join(missing)}."] if missing else []


def score_whole_sequences(options: Options) -> tuple[list[RunScores], list[str]]:
    """Runs any missing trials. Returns the scores of the runs and then of --others, and notes on them."""
    runs, sequences, seed_count = options.runs, options.sequences, options.seed_count
    # Read first, so that a wrong --others fails before any tracking.
    other_scores = [
        scores
        for directory in options.other_results_directories
        for scores in scoring.score_runs(directory, sequences)
    ]
    directories = runner.evaluate_runs(
        runs, sequences, options.results_directory, seed_count, parallel_config=options.parallel_config
    )
    run_scores = [
        scoring.score_run(directory, sequences, seeds=range(run.seed, run.seed + seed_count))
        for run, directory in zip(runs, directories, strict=True)
    ]
    notes = [f"Measured over {seed_count} seeds, with ± their standard deviation."] if seed_count > 1 else []
    notes += options.notes
    for scores in other_scores:
        if len(scores.errors) == len(sequences):
            run_scores.append(scores)
        else:
            notes.append(f"{scores.name} lacks some sequences and is left out.")
    return run_scores, notes


def compare_on_clips(options: Options) -> comparison.Comparison:
    """Runs any missing clips, and compares each run with the first."""
    assert options.clip_protocol
    clips_directory = options.results_directory / "clips"
    return comparison.run_comparison(
        options.runs, options.sequences, options.clip_protocol, clips_directory, options.parallel_config
    )


def write_comparison(result: comparison.Comparison, title: str, options: Options, name: str) -> None:
    """Prints the table of `result`, and writes it with the figure and the JSON file, each under `name`."""
    record, stem = (
        comparison_report.make_record(result, title, options.notes),
        options.output_directory / name,
    )
    comparison_report.write_comparison(result, record, stem)
    write_table(comparison_report.make_table(record), stem)


def write_table(table: ResultTable, stem: Path) -> None:
    """Prints `table`, and writes it to the path `stem` plus .md, .csv and .tex."""
    tables.write_table(table, stem)
    print(tables.format_markdown(table))
    log_output(stem)


def log_output(path: Path) -> None:
    """Logs that `path` was written in several formats."""
    process.log_message(f"wrote {path.with_suffix('.*')}")


def _select_runs(parser: Parser, default_runs: list[Run]) -> list[Run]:
    """Returns the `default_runs` that the flags of `parser` select, and the variants that they add."""
    values, runs_by_name = parser.values, {run.name: run for run in default_runs}
    changes = {"preset": values.preset, "weights": values.weights, "settings": parser.get_setting_overrides()}
    added_runs = []
    if values.tracker:
        added_runs = [make_variant(Run(registry.find_spec(values.tracker).name, values.tracker), **changes)]
    elif not default_runs and (any(changes.values()) or values.loss):
        raise InputError("--preset, --weights and --loss need --tracker here")
    elif any(changes.values()) and not values.every_run:
        added_runs = [make_variant(default_runs[0], **changes)]
    if not runs_by_name.keys() >= set(values.runs) or (default_runs and not values.runs and not added_runs):
        raise InputError(f"--runs must list some of {', '.join(runs_by_name)}")
    for run in added_runs:
        if runs_by_name.get(run.name, run) != run:
            raise InputError(f"this experiment has another run named {run.name}: rename the tracker")

    def list_ablated_settings(run: Run) -> list[str]:
        return [name for name, value in run.settings.items() if default_runs[0].settings.get(name) != value]

    runs = [runs_by_name[name] for name in values.runs]
    if values.every_run:
        runs = [make_variant(run, **changes, fixed_settings=list_ablated_settings(run)) for run in runs]
    base_run = (added_runs or runs)[:1]
    component_values = parser.get_components() if base_run else {}
    variants = [make_variant(base_run[0], loss=loss) for loss in dict.fromkeys(values.loss)]
    for name, texts in component_values.items():
        variants += [make_variant(base_run[0], settings={name: text}) for text in dict.fromkeys(texts)]
    if len({run.name for run in variants}) < len(variants):
        raise InputError(
            "two values of one flag differ only in punctuation, which run names omit: rewrite one"
        )
    return list({run.name: run for run in (*runs, *added_runs, *variants)}.values())
