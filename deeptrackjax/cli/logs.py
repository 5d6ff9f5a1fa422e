"""Routes log records to standard error and to a log file, as absl's logging flags select."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from deeptrackjax.core.errors import InputError

PROGRAM_NAME = "deeptrackjax"
# These replace absl's descriptions, whose defaults differ.
FLAG_HELP = {
    "verbosity": "Or -v. 1 adds debug records, -1 leaves warnings and errors, and -2 only errors.",
    "log_dir": "A directory for a log file, which takes the messages. Warnings and errors are also printed.",
    "logtostderr": "Log to standard error with absl's prefix, and to no file.",
    "alsologtostderr": "Log to standard error as well as to the file in --log_dir.",
    "stderrthreshold": "The lowest severity on standard error: debug, info, warning, error or fatal.",
}

package_logger = logging.getLogger(PROGRAM_NAME)


class _Handler(logging.Handler):
    """Calls `write` above any progress bar. Does nothing if the terminal has closed."""

    def __init__(self, write: Callable[[logging.LogRecord], object]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError), tqdm.external_write_mode(sys.stderr):
            self._write(record)


def _print_record(record: logging.LogRecord) -> None:
    if not record.exc_info:  # The interpreter prints the traceback.
        print(f"{PROGRAM_NAME}: {record.getMessage()}", file=sys.stderr)


_plain_handler = _Handler(_print_record)
_cleanup = contextlib.ExitStack()  # Undoes `apply_flags`.


@contextlib.contextmanager
def handle_records() -> Iterator[None]:
    """Prints the package's messages as plain lines, until `apply_flags` selects otherwise."""
    with _cleanup:
        _cleanup.callback(setattr, package_logger, "propagate", package_logger.propagate)
        _cleanup.callback(package_logger.setLevel, package_logger.level)
        package_logger.propagate = False
        package_logger.setLevel(logging.INFO)
        _add_handler(package_logger, _plain_handler)
        yield


def apply_flags(values: Mapping[str, Any]) -> None:
    """Applies `values`, the logging flags that are present, by name. No value hides an error."""
    from absl import flags
    from absl import logging as absl_logging
    from absl.logging import converter

    flags.FLAGS.mark_as_parsed()  # absl's handler reads its flags from there.
    verbosity = values.get("verbosity", absl_logging.INFO)
    absl_logging.set_verbosity(verbosity)  # For a user's code that calls `absl.logging`.
    level = converter.absl_to_standard(min(verbosity, absl_logging.DEBUG))
    package_logger.setLevel(min(level, logging.ERROR))
    threshold = converter.string_to_standard(absl_logging.STDERRTHRESHOLD.value)
    directory = None if values.get("logtostderr") else values.get("log_dir")
    prints_all = values.get("logtostderr") or values.get("alsologtostderr")
    plain_level = logging.WARNING if directory else logging.NOTSET
    if "stderrthreshold" in values:
        plain_level = min(threshold, logging.ERROR)
    if directory or prints_all:
        _add_absl_handler(directory)

    def is_plain(record: logging.LogRecord) -> bool:
        is_printed_by_absl = prints_all or (directory and record.levelno >= threshold)
        return record.levelno >= plain_level and not is_printed_by_absl

    _plain_handler.addFilter(is_plain)
    _cleanup.callback(_plain_handler.removeFilter, is_plain)


def _add_absl_handler(directory: str | None) -> None:
    """Sends every logger's records to a new file in `directory`, or else to standard error."""
    from absl import logging as absl_logging

    absl_handler: absl_logging.PythonHandler = absl_logging.PythonHandler()
    if directory:
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
            absl_handler.start_logging_to_file(PROGRAM_NAME, directory)
        except (OSError, ValueError) as error:
            raise InputError(f"--log_dir must be a writable directory, not {directory!r}") from error
        _cleanup.callback(absl_handler.close)
    # The root logger keeps its level, since JAX's and Matplotlib's debug records would bury the package's.
    for logger in package_logger, logging.root:
        _add_handler(logger, _Handler(absl_handler.handle))


def _add_handler(logger: logging.Logger, handler: logging.Handler) -> None:
    logger.addHandler(handler)
    _cleanup.callback(logger.removeHandler, handler)
