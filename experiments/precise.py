"""Scores `precise`'s boxes and masks, and compares its output and speed with transformers' SAM 2.1.

usage: python -m experiments.precise DATASET [flags]

The parts `agreement` and `speed` need PyTorch and transformers: pip install 'deeptrackjax[reference]'.
"""

from pathlib import Path

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.io import datasets
from deeptrackjax.tracking import registry
from experiments.benchmarks import sam_benchmarks, timing

PARTS = ("accuracy", "agreement", "speed")


def main(arguments: list[str]) -> None:
    """Runs the benchmarks that --parts names, and writes and prints a table for each."""
    process.configure_jax()
    parser = Parser(__doc__, "DATASET")
    parser.add_flag("list", "parts", list(PARTS), "The benchmarks to run.")
    parser.add_flag("list", "sequences", [], "The sequences to use; by default all.")
    parser.add_flag("string", "weights", None, "A SAM 2.1, as a Hugging Face name or a directory.")
    parser.add_flag("integer", "crop_size", None, "The width and height of SAM's input, in pixels.")
    parser.add_flag("integer", "frames", 12, "The number of frames to time in each sequence.", lower_bound=3)
    parser.add_flag("string", "out", "tables", "The output directory for the tables and the boxes.")
    (dataset,) = parser.parse_arguments(arguments)
    values, output_directory = parser.values, Path(parser.values.out)
    timing.check_parts(values.parts, PARTS)

    settings = {"crop_size": values.crop_size} if values.crop_size else {}
    spec = registry.resolve_spec("precise", None, values.weights, **settings)
    sequences = datasets.find_sequences(Path(dataset), values.sequences)
    benchmarks = {
        "accuracy": lambda: sam_benchmarks.benchmark_accuracy(spec, sequences, output_directory),
        "agreement": lambda: sam_benchmarks.benchmark_agreement(spec, sequences[0]),
        "speed": lambda: sam_benchmarks.benchmark_speed(spec, sequences, values.frames),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    process.log_message(f"measuring on {process.get_device_name()}")
    for part in values.parts:
        timing.write_and_print_table(benchmarks[part](), output_directory / f"precise_{part}")


if __name__ == "__main__":
    process.run_process(main)
