"""Maps a function over tasks in this process, in local worker processes or on a Dask cluster."""

import concurrent.futures
import contextlib
import functools
import multiprocessing.connection
import multiprocessing.sharedctypes
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import jax_config

Task = TypeVar("Task")
Result = TypeVar("Result")
Submit = Callable[..., concurrent.futures.Future]

CONNECT_TIMEOUT_SECONDS = 10


class ParallelConfig(NamedTuple):
    """Where trials run, and how many share each compiled call."""

    worker_count: int = 1  # Local processes. With 1, trials run in this process.
    scheduler_address: str | None = None  # A Dask scheduler, which takes precedence over `worker_count`.
    batch_size: int | None = None  # By default, `batching.choose_batch_size` for this process's device.
    submit: Submit | None = None  # Starts a call on a running worker. `open_workers` sets it.


SERIAL = ParallelConfig()


@contextlib.contextmanager
def open_workers(config: ParallelConfig) -> Iterator[ParallelConfig]:
    """Yields a copy of `config` whose workers, and so their compiled programs, last until the block ends."""
    if config.submit or (config.worker_count == 1 and not config.scheduler_address):
        yield config
    else:
        with (_connect_to_cluster if config.scheduler_address else _start_processes)(config) as open_config:
            yield open_config


def flat_map_unordered(
    function: Callable[[Task], Iterable[Result]], tasks: list[Task], config: ParallelConfig
) -> Generator[tuple[Task, Result]]:
    """Yields `(task, result)` for each result in `function(task)`, computed on the workers of `config`.

    In this process each result is yielded at once, and from a worker when its task ends. The remaining
    tasks are canceled when the workers are closed: with the generator, unless `config` is already open.
    """
    with open_workers(config) as config:
        if config.submit is None:
            yield from ((task, result) for task in tasks for result in function(task))
            return
        pending = {config.submit(_list_results, function, task): task for task in tasks}
        for future in concurrent.futures.as_completed(pending):
            task = pending.pop(future)
            yield from ((task, result) for result in future.result())


def _list_results(function: Callable[[Task], Iterable[Result]], task: Task) -> list[Result]:
    _configure_jax_once()  # Dask workers may join at any time, and do not inherit the environment.
    return list(function(task))


@contextlib.contextmanager
def _start_processes(config: ParallelConfig) -> Iterator[ParallelConfig]:
    context, worker_count = multiprocessing.get_context("spawn"), config.worker_count
    worker_pipe, parent_pipe = context.Pipe(duplex=False)
    worker_arguments = worker_pipe, context.Value("i", 0), max((os.cpu_count() or 1) // worker_count, 1)
    pool = concurrent.futures.ProcessPoolExecutor(worker_count, context, _init_worker, worker_arguments)
    # `parent_pipe` closes first, which stops the workers, so the pool does not wait for abandoned tasks.
    with worker_pipe, pool, parent_pipe:
        try:
            yield config._replace(submit=pool.submit)
        except concurrent.futures.BrokenExecutor as error:
            raise InputError("a worker process died, perhaps out of memory: run again to resume") from error


def _init_worker(
    pipe: multiprocessing.connection.Connection,
    started_count: multiprocessing.sharedctypes.Synchronized,
    thread_count: int,
) -> None:
    """Selects a device round-robin by `started_count`, and exits when the parent's end of `pipe` closes."""

    def exit_with_parent() -> None:
        multiprocessing.connection.wait([pipe])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent also receives Ctrl-C, and handles it.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    os.environ.setdefault("PJRT_NPROC", str(thread_count))  # XLA's default is every core, in each worker.
    _configure_jax_once()
    with started_count.get_lock():
        worker_index = started_count.value
        started_count.value += 1
    devices = jax.local_devices()
    if len(devices) > 1:
        jax.config.update("jax_default_device", devices[worker_index % len(devices)])


@contextlib.contextmanager
def _connect_to_cluster(config: ParallelConfig) -> Iterator[ParallelConfig]:
    try:
        import distributed
    except ImportError as error:
        raise InputError("--scheduler needs Dask: pip install 'deeptrackjax[dask]'") from error
    with distributed.Client(config.scheduler_address, timeout=CONNECT_TIMEOUT_SECONDS) as client:
        worker_count = max(config.worker_count, sum(client.nthreads().values()))
        yield config._replace(worker_count=worker_count, submit=client.get_executor(pure=False).submit)


@functools.cache
def _configure_jax_once() -> None:
    jax_config.configure_jax()
