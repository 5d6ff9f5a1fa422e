"""The `deeptrackjax` command. A subcommand imports JAX only after its flags are parsed."""

import atexit
import gc
import importlib
import sys

from deeptrackjax import __version__
from deeptrackjax.cli import process
from deeptrackjax.core.errors import InputError

SUBCOMMANDS = {
    "demo": "Track a generated scene, write a video and print the score.",
    "track": "Track boxes through a video, a directory of frames or a camera.",
    "render": "Draw a saved track on its video, or blur or crop to the target.",
    "measure": "Compute distance, speed and acceleration from a saved track.",
    "download": "Download a dataset's sequences.",
    "evaluate": "Run a tracker on OTB, VOT, GOT-10k or LaSOT.",
    "report": "Score results, and write tables, plots and an HTML page.",
    "compare": "Test whether a loss, a setting or a tracker is better than another.",
    "tune": "Search for the best arguments of a loss and settings of a tracker.",
    "inspect": "Write a tracker's per-frame diagnostics as an HTML page and a video.",
    "pretrain": "Train DLT's encoder, or a class cue for DeepTrack.",
    "trax": "Serve a tracker to the VOT toolkit.",
}
# The flags of every subcommand whose value may be the next argument.
VALUE_FLAGS = ("v", "verbosity", "log_dir", "stderrthreshold", "flagfile")


def main(arguments: list[str]) -> None:
    """Runs the subcommand that `arguments` name, or prints the help or the version. Flags may precede it."""
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index].lstrip("-") in VALUE_FLAGS else 1
    leading_flags, name = arguments[:index], arguments[index] if index < len(arguments) else None
    listing = "".join(f"  {name:<10}{summary}\n" for name, summary in SUBCOMMANDS.items())
    usage = f"usage: deeptrackjax SUBCOMMAND [flags]\n\n{listing}\nEach subcommand has its own --help."
    if "--version" in leading_flags:
        print(__version__)
    elif name in SUBCOMMANDS:
        importlib.import_module(f"deeptrackjax.cli.{name}").main([*leading_flags, *arguments[index + 1 :]])
    elif not arguments or name == "help" or {"--help", "-h", "--helpshort"} & set(leading_flags):
        print(usage)
    elif "--helpfull" in leading_flags:
        from deeptrackjax.cli.flags import Parser

        Parser(f"{usage}\n").parse_arguments(["--helpfull"])
    else:
        cause = (
            f"no subcommand after {' '.join(arguments)}" if name is None else f"unknown subcommand {name!r}"
        )
        raise InputError(f"{cause}; the subcommands are {', '.join(SUBCOMMANDS)}")


def run() -> None:
    """Runs `main` on the process's arguments and exits. This is the console script's entry point."""
    gc.set_threshold(50_000)  # Importing and tracing allocate many objects and little garbage.
    # A decoding thread needs the GIL between packets, and by default waits 5 ms for it each time.
    sys.setswitchinterval(2e-4)
    atexit.register(gc.freeze)  # Otherwise the interpreter's exit traverses every object several times.
    process.run_process(main)
