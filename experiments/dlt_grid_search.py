"""The grid search over motion settings in section 4.1 of the DLT paper.

usage: python -m experiments.dlt_grid_search OTB [flags]
"""

import numpy as np
import pandas as pd

from deeptrackjax.cli import process
from deeptrackjax.evaluation.tables import ResultTable
from deeptrackjax.evaluation.variants import make_variant
from experiments import dlt_paper as paper
from experiments.common import experiment, paper_tables

TITLE = "DLT: the best motion setting for each sequence"
METRICS = [paper_tables.Metric("auc", ".3f"), *paper.METRICS]
RUNS = [
    make_variant(
        paper.PER_SEQUENCE,
        f"dlt-{translation}px-{scale}",
        settings={"translation_sigma": translation, "scale_sigma": scale},
    )
    for translation in (2, 4, 12)
    for scale in (0.005, 0.01, 0.02)
]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and tabulates the run with the highest AUC on each."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.COMPARABLE_SEQUENCES)
    scores, notes = experiment.score_whole_sequences(options)
    values = np.array(  # [runs, metrics, sequences]
        [[paper_tables.compute_metric(run, metric).mean(axis=1) for metric in METRICS] for run in scores]
    )
    rows = [
        [options.sequences[index].name, scores[best_run].name, *values[best_run, :, index]]
        for index, best_run in enumerate(values[:, 0].argmax(axis=0))
    ]
    formats = {metric.name: metric.number_format for metric in METRICS}
    table = ResultTable(
        TITLE, pd.DataFrame(rows, columns=["Sequence", "Best run", *formats]), formats, notes=notes
    )
    experiment.write_table(table, options.output_directory / "dlt_grid_search")


if __name__ == "__main__":
    process.run_process(main)
