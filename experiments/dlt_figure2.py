"""DLT's Figure 2: the filters of the encoder's first layer, which should be localized edge detectors.

usage: python -m experiments.dlt_figure2 [flags]
"""

from pathlib import Path

import numpy as np

from deeptrackjax.cli import process
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dlt import architecture, network
from experiments.common import experiment, plots


def main(arguments: list[str]) -> None:
    """Loads the encoder and draws its first-layer filters."""
    parser = experiment.make_parser(__doc__)
    parser.add_flag("string", "weights", None, "An encoder from pretrain, in place of the shipped one.")
    parser.parse_arguments(arguments)
    _, encoder = weight_files.load_encoder(Path(parser.values.weights or weight_files.ENCODER_PATH))
    kernel = np.asarray(encoder[network.get_layer_name(0)]["kernel"])
    path = experiment.make_output_directory(parser) / "dlt_figure2.png"
    plots.plot_filters(kernel, architecture.PATCH_SIZE, path)
    experiment.log_output(path)


if __name__ == "__main__":
    process.run_process(main)
