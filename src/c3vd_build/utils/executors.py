"""Worker pools that run jobs inline, in threads, in local processes or on any executor."""

import gc
import logging
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from c3vd_build.errors import MissingDependencyError, OptionStyle, RemoteError, option_style

_logger = logging.getLogger(__name__)

_MAX_PENDING_JOBS = 1024  # for an executor with an unknown number of workers
_WORKER_ENVIRONMENT = {
    # There is one process per core, so the libraries' thread pools would oversubscribe the CPU.
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "RAYON_NUM_THREADS": "1",
    # Keep freed frame buffers, rather than have the kernel zero new pages for each frame.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # loky would report the lookup tables of a large view as a leak, and restart the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12",
}


def count_usable_cores() -> int:
    """Return the number of cores that CPU affinity and the container's CPU quota allow."""
    import loky  # imported on use, because the loaders need only threads

    return int(loky.cpu_count())


@dataclass(frozen=True)
class WorkerPool:
    """A submit function with a limit on the number of pending jobs."""

    submit: Callable[[Callable[[Any], Any], Any], Future[Any]]
    max_pending_jobs: int

    def run_jobs[Key, Job, Result](
        self, function: Callable[[Job], Result], jobs: Iterable[tuple[Key, Job]]
    ) -> Iterator[tuple[Key, Result]]:
        """Yield the key and result of each job, in completion order.

        `jobs` is consumed lazily, while fewer than `max_pending_jobs` are pending.
        """
        remaining_jobs = iter(jobs)
        pending_keys: dict[Future[Result], Key] = {}
        while True:
            for key, job in islice(remaining_jobs, self.max_pending_jobs - len(pending_keys)):
                pending_keys[self.submit(_bind_option_style(function), job)] = key
            if not pending_keys:
                return
            for future in wait(pending_keys, return_when=FIRST_COMPLETED).done:
                yield pending_keys.pop(future), future.result()


@contextmanager
def create_process_pool(worker_count: int) -> Iterator[WorkerPool]:
    """Create a pool of new interpreters that exit with this process, or run inline if `worker_count` <= 1.

    The pool needs neither `fork` nor a `__main__` guard.
    """
    if worker_count <= 1:
        yield WorkerPool(_run_inline, 1)
        return
    with _start_processes(worker_count) as pool:
        yield pool


@contextmanager
def _start_processes(worker_count: int) -> Iterator[WorkerPool]:
    import loky

    _logger.debug("Starting %d worker processes", worker_count)
    worker_connection, parent_connection = Pipe(duplex=False)
    pool = loky.ProcessPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(worker_connection,), env=_WORKER_ENVIRONMENT
    )
    try:
        with _ignore_sigint():  # the workers inherit this, so only the parent handles Ctrl-C
            pool.submit(int)  # starts every worker
        yield WorkerPool(pool.submit, 4 * worker_count)
    finally:
        pool.shutdown(kill_workers=True)
        parent_connection.close()
        worker_connection.close()


@contextmanager
def create_thread_pool(worker_count: int) -> Iterator[WorkerPool]:
    pool = ThreadPoolExecutor(worker_count)
    try:
        yield WorkerPool(pool.submit, 2 * worker_count)
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_processes[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], max_workers: int
) -> Iterator[Result]:
    """Yield `function(job)` for each job, in order.

    This process is one of the workers, so it makes progress while the others start. Choose `max_workers` by the amount
    of work: each process takes about 0.4 s to start.
    """
    process_count = min(len(jobs), max_workers)
    if process_count > 1:
        process_count = min(process_count, count_usable_cores())
    if process_count <= 1:
        yield from map(function, jobs)
        return
    remaining_jobs = deque(jobs)
    futures: deque[Future[Result]] = deque()  # in the order of `jobs`
    with _start_processes(process_count - 1) as pool:
        while remaining_jobs:
            # The queue shortens toward the end, so that all processes finish together.
            max_pending_jobs = min(pool.max_pending_jobs, (process_count - 1) * (len(remaining_jobs) - 1))
            if sum(not future.done() for future in futures) < max_pending_jobs:
                futures.append(pool.submit(_bind_option_style(function), remaining_jobs.popleft()))
            else:
                futures.append(_run_inline(function, remaining_jobs.popleft()))
                if futures[-1].exception():
                    remaining_jobs.clear()  # an earlier job may still fail, and its error comes first
            while futures and futures[0].done():
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order.

    After an exception or Ctrl-C, pending calls are canceled and running ones are not awaited.
    """
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(_bind_option_style(function), items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def wrap_executor(executor: Executor) -> Iterator[WorkerPool]:
    """Use the caller's `executor` as a pool. On exit, cancel the pending jobs and leave the executor running."""
    futures: list[Future[Any]] = []

    def submit(function: Callable[[Any], Any], job: Any) -> Future[Any]:
        futures.append(executor.submit(function, job))
        return futures[-1]

    try:
        yield WorkerPool(submit, _MAX_PENDING_JOBS)
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def connect_to_dask(address: str) -> Iterator[Executor]:
    """Connect to the Dask scheduler at `address`, and provide its executor."""
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise MissingDependencyError(
            "--scheduler requires Dask, which is not installed.", 'In the checkout, run: pip install ".[cluster]"'
        ) from error
    _logger.debug("Connecting to the Dask scheduler at %s", address)
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise RemoteError(
            f"Cannot connect to a Dask scheduler at {address}.", "Check the address, and that the scheduler is running."
        ) from error
    with client:
        try:
            yield client.get_executor(pure=False)
        except (KilledWorker, CancelledError) as error:
            raise RemoteError(
                f"The Dask cluster at {address} lost its scheduler, or its workers died repeatedly.",
                "Completed work is kept: run the same command again to resume.",
            ) from error


def _run_inline[Job, Result](function: Callable[[Job], Result], job: Job) -> Future[Result]:
    future: Future[Result] = Future()
    try:
        future.set_result(function(job))
    except Exception as error:
        future.set_exception(error)
    return future


@contextmanager
def _ignore_sigint() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    original_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, original_handler)


class _PandasImportBlocker:
    """An import hook that blocks pandas.

    pyarrow imports it only to test whether a list is a Series, which costs each worker 0.2 s and 50 MB.
    """

    def find_spec(self, fullname: str, path: object, target: object = None) -> None:
        if fullname == "pandas":
            raise ModuleNotFoundError(fullname)


def _initialize_worker(connection: Connection) -> None:
    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            connection.recv_bytes()  # nothing is sent: this blocks until the parent closes the pipe
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    sys.meta_path.insert(0, _PandasImportBlocker())
    gc.set_threshold(100_000)  # jobs allocate few objects, and importing the libraries leaves no garbage


def _bind_option_style[Job, Result](function: Callable[[Job], Result]) -> Callable[[Job], Result]:
    """Return a picklable `function` whose messages spell options as the caller's do, in any thread or process."""
    return partial(_call_with_option_style, option_style.get(), function)


def _call_with_option_style[Job, Result](style: OptionStyle, function: Callable[[Job], Result], job: Job) -> Result:
    with option_style.set(style):
        return function(job)
