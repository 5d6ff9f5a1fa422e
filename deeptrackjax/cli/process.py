"""Process-level behavior of every binary: exit statuses, one-line errors, log messages and signals."""

import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from traceback import walk_stack
from types import FrameType
from typing import NoReturn, TypeVar

from tqdm import tqdm

from deeptrackjax.cli import logs
from deeptrackjax.core.errors import InputError
from deeptrackjax.io import jax_config

INTERRUPTED_STATUS = 130
PROGRESS_DELAY_SECONDS = 5
MIN_LOGGED_SECONDS = 0.1
FIRST_PROGRAMS = "step_on_view", "init_on_view", "compute_init_window", "redetect_on_view"
T = TypeVar("T")

logger = logging.getLogger(__name__)


def run_process(main: Callable[[list[str]], None]) -> NoReturn:
    """Runs `main` on the process's arguments and exits. SIGTERM and SIGHUP are handled like Ctrl-C."""
    sys.unraisablehook = _handle_unraisable
    with _handle_stop_signals(_raise_interrupt):
        sys.exit(run_and_get_status(main, sys.argv[1:]))


def run_and_get_status(main: Callable[[list[str]], None], arguments: list[str]) -> int:
    """Calls `main(arguments)` and returns the exit status.

    An error that the user can correct is logged on one line. Any other propagates with its traceback.
    """
    with logs.handle_records():
        try:
            with log_duration("the command"):
                main(arguments)
            if (jax := sys.modules.get("jax")) and logger.isEnabledFor(logging.DEBUG):
                logger.debug("JAX %s ran on %s", jax.__version__, get_device_name())
            sys.stdout.flush()
        except BrokenPipeError:  # The reader, such as `head`, has closed standard output.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except KeyboardInterrupt as interrupt:
            logger.error(_append_notes("interrupted", interrupt))
            return INTERRUPTED_STATUS
        except (InputError, OSError) as error:
            log_error(error)
            return 1
        except Exception as error:
            is_xla_oom = isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
            if not (is_xla_oom or isinstance(error, MemoryError)):
                logger.exception("unexpected error")
                raise
            logger.error("error: out of memory: use smaller settings, or fewer targets or workers")
            return 1
    return 0


def log_message(message: str) -> None:
    """Logs an informational line, which a negative --verbosity hides."""
    logger.info(message, stacklevel=2)


def log_warning(message: str) -> None:
    """Logs a line about a result that may be wrong or incomplete."""
    logger.warning(message, stacklevel=2)


def log_error(error: Exception) -> None:
    """Logs the cause of `error` and its notes on one line."""
    cause = str(error)
    if isinstance(error, OSError) and error.strerror:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    logger.error(" ".join(_append_notes(f"error: {cause}", error).splitlines()), stacklevel=2)


@contextlib.contextmanager
def log_duration(subject: str) -> Iterator[None]:
    """Logs how long the block took as a debug record, unless it raises."""
    start_time = time.perf_counter()
    yield
    logger.debug("%s took %.2f s", subject, time.perf_counter() - start_time, stacklevel=3)


def configure_jax() -> None:
    """Imports JAX and sets its options. Slow traces and compilations become debug records."""
    with log_duration("importing JAX"):
        jax_config.configure_jax()
    _register_jax_listener()


@functools.cache
def _register_jax_listener() -> None:
    import jax

    def log_event(event: str, duration_secs: float, **details: str | int) -> None:
        if duration_secs >= MIN_LOGGED_SECONDS and "fun_name" in details:
            logger.debug("%s of %s: %.2f s", event.rpartition("/")[2], details["fun_name"], duration_secs)

    jax.monitoring.register_event_duration_secs_listener(log_event)


@contextlib.contextmanager
def show_elapsed_time(message: str) -> Iterator[None]:
    """Shows `message` and the elapsed time on a terminal, once the block has run for a few seconds."""
    finished = threading.Event()
    with tqdm(
        desc=message, bar_format="{desc}: {elapsed}", delay=PROGRESS_DELAY_SECONDS, leave=False, disable=None
    ) as status_line:

        def refresh_status_line() -> None:
            while not finished.wait(1):
                status_line.update()

        threading.Thread(target=refresh_status_line, daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def prefetch_programs(tracker_name: str) -> None:
    """Starts to load the executables that the tracker last used, so that they load during other imports."""
    from deeptrackjax.io import program_cache

    program_cache.prefetch_programs(tracker_name, FIRST_PROGRAMS)


def get_device_name() -> str:
    """Returns the kind of JAX's default device, such as "cpu"."""
    import jax

    return jax.devices()[0].device_kind


@contextlib.contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Yields an event that the first stop signal sets, so that the block can finish its files.

    A second SIGINT or SIGTERM raises `KeyboardInterrupt`.
    """
    stop_requested = threading.Event()

    def handle_signal(number: int, _: FrameType | None) -> None:
        # A closing terminal and its shell each send SIGHUP, so a repeated SIGHUP does not abort the block.
        if stop_requested.is_set() and number in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        stop_requested.set()

    with _handle_stop_signals(handle_signal):
        yield stop_requested


def call_interruptibly(function: Callable[[], T]) -> T:
    """Returns `function()`, but exits the process on a stop signal, even while it blocks in native code.

    Python handles signals only on the main thread and between bytecodes, so `function` gets another thread.
    Neither its `finally` blocks nor any `atexit` handlers run on such an exit.
    """
    with _handle_stop_signals(lambda *_: _exit_interrupted()), ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def _append_notes(message: str, error: BaseException) -> str:
    return "; ".join([message, *getattr(error, "__notes__", [])])


@contextlib.contextmanager
def _handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and under nohup it must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _raise_interrupt(_: int, frame: FrameType | None) -> None:
    """Raises `KeyboardInterrupt`, or exits during an import, which can swallow it or crash an extension."""
    if any(caller.f_code.co_filename.startswith("<frozen importlib") for caller, _ in walk_stack(frame)):
        _exit_interrupted()
    raise KeyboardInterrupt


def _handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Exits on a `KeyboardInterrupt` in a finalizer or in JAX's garbage collection callback.

    Python would otherwise discard it.
    """
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        _exit_interrupted()
    sys.__unraisablehook__(unraisable)


def _exit_interrupted() -> NoReturn:
    try:
        # Not logged, since the handler's lock imports a module and may be held by the interrupted code.
        print("deeptrackjax: interrupted", file=sys.stderr)
    finally:
        os._exit(INTERRUPTED_STATUS)
