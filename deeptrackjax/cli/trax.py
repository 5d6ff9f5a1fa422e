"""usage: deeptrackjax trax [flags]

Serves a tracker over the TraX protocol. Use it as the command in the VOT toolkit's trackers.ini.
"""

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser


def main(arguments: list[str]) -> None:
    """Serves the selected tracker until the TraX client quits."""
    parser = Parser(__doc__)
    parser.add_seed_flag()
    _, spec = parser.parse_with_tracker(arguments)
    process.configure_jax()
    from deeptrackjax.evaluation import toolkits
    from deeptrackjax.tracking import factory

    toolkits.serve_trax(factory.get_cached_tracker(spec), parser.values.seed)
