"""Running one engine job, under torchrun if it has several ranks, and relaying what it reports."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from prefect_finetune.errors import EngineCrash, FinetuneError, Interrupted, MachineLost, OutOfMemory
from prefect_finetune.launch.forks import Fork, fork_server
from prefect_finetune.launch.hardware import memory_kills, share_cores, topology
from prefect_finetune.launch.processes import stop_trees
from prefect_finetune.launch.rendezvous import Rendezvous
from prefect_finetune.spec.jobs import (
    CORES_VARIABLE,
    EVENT,
    LAUNCHER_VARIABLE,
    LONGEST_STOP_SECONDS,
    MODELS_VARIABLE,
    STOP_FILE,
    STOP_SECONDS,
    Done,
    Event,
    Failure,
    Job,
    Note,
    Progress,
    RawResult,
    SaveTime,
    SelfTestJob,
)

Listen = Callable[[Event], None]
ReasonToStop = Callable[[], FinetuneError | None]

_SECONDS_AFTER_FAILURE = 5
_TUNABLES = "GLIBC_TUNABLES"

# Set by a surrounding launcher, these would make the engine take itself for one of that launcher's ranks.
_FOREIGN = ("ACCELERATE_", "TORCHELASTIC_", "PET_", "OMPI_COMM_WORLD_", "PMI_", "MV2_COMM_WORLD_")
_FOREIGN_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def stop_seconds(save_seconds: float) -> int:
    """How long an engine may take to stop: for an upload that is under way, its last checkpoint, and a margin."""
    return min(STOP_SECONDS + round(3 * save_seconds), LONGEST_STOP_SECONDS)


def command(job: Job, job_file: Path, rendezvous: Rendezvous | None = None) -> list[str]:
    # -P keeps the working folder off the module path, where a user's datasets/ or evaluate.py would be found.
    python = [sys.executable, "-P"]
    engine = ["-m", "prefect_finetune.engine", str(job_file)]
    if job.hardware.world_size == 1:  # torchrun would only add an import of torch
        return python + engine
    options = [f"--nproc-per-node={job.hardware.ranks_per_node}", f"--log-dir={job_file.parent / 'torchrun'}"]
    if rendezvous:
        options += [f"--nnodes={job.hardware.nodes}", f"--node-rank={rendezvous.node}"]
        options += [f"--master-addr={rendezvous.address}", f"--master-port={rendezvous.port}"]
    else:
        options += ["--standalone", "--local-addr=127.0.0.1"]
    return [*python, "-m", "torch.distributed.run", *options, *engine]


def with_huge_pages(variables: Mapping[str, str]) -> dict[str, str]:
    """New memory then comes 2 MiB at a time. glibc reads this as a process starts, and a user's own value wins."""
    return {**variables, _TUNABLES: ":".join(filter(None, ["glibc.malloc.hugetlb=1", variables.get(_TUNABLES)]))}


def environment(job: Job, extra: Mapping[str, str], rendezvous: Rendezvous | None = None) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN) and k not in _FOREIGN_NAMES}
    cores, threads = share_cores(topology(), job.hardware.ranks_per_node)
    defaults = {"OMP_NUM_THREADS": str(threads)}
    if job.hardware.device == "cuda" and "PYTORCH_ALLOC_CONF" not in {*inherited, *extra}:
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # every micro-batch has another size
    if not rendezvous:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    elif interface := rendezvous.interface:
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    fixed = {LAUNCHER_VARIABLE: str(os.getpid()), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    # torchrun's option, in the form that torch 2.11 passes over.
    fixed["PET_SHUTDOWN_TIMEOUT"] = str(stop_seconds(job.hardware.save_seconds))
    fixed["DS_ACCELERATOR"] = job.hardware.device
    if job.hardware.device == "cpu":
        fixed |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
        fixed |= {CORES_VARIABLE: json.dumps(cores)} if len(cores) > 1 else {}
    variables = defaults | inherited | dict(extra) | fixed
    # Ranks that hold a part of the weights touch a little of much memory, and would pay for whole pages.
    return with_huge_pages(variables) if job.hardware.device == "cpu" and job.hardware.world_size == 1 else variables


@contextmanager
def keeping_models() -> Iterator[dict[str, str]]:
    """Yield the variables with which jobs that follow each other on this machine share the models that they fetch."""
    with tempfile.TemporaryDirectory(prefix="prefect-finetune-", ignore_cleanup_errors=True) as folder:
        yield {MODELS_VARIABLE: folder}


@contextmanager
def ignoring_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def deferring_ctrl_c() -> Iterator[Callable[[], None]]:
    """Yield a function that raises a Ctrl-C which has come. A second one is raised at once.

    Python would raise it wherever this thread is: in a finaliser, which drops it, or with a lock just taken.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: None
        return
    has_come = False

    def remember(*_: object) -> None:
        nonlocal has_come
        has_come = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def raise_ctrl_c() -> None:
        if has_come:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, remember)
    try:
        yield raise_ctrl_c
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise_ctrl_c()


class Engine:
    def __init__(
        self, process: "subprocess.Popen[str] | Fork", folder: Path, listen: Listen, save_seconds: float
    ) -> None:
        self.process = process
        self.folder = folder
        self.save_seconds = save_seconds
        self.listen = listen
        self.training = False
        self._memory_kills = memory_kills()
        self.done: Done | None = None
        self.failures: list[Failure] = []
        self.output: deque[str] = deque(maxlen=200)
        self._lines: queue.Queue[str | None] = queue.Queue()
        self._open_pipes = 2
        for pipe in (process.stdout, process.stderr):
            threading.Thread(target=self._read, args=(pipe,), daemon=True).start()

    def _read(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                self._lines.put(line)
        self._lines.put(None)

    def relay(self, keep_going: Callable[[], bool]) -> None:
        """Pass events on until the engine has ended, has failed, or is no longer wanted."""
        deadline = None
        while self._open_pipes and keep_going() and (deadline is None or time.monotonic() < deadline):
            with suppress(queue.Empty):
                self._take(self._lines.get(timeout=0.2))
            if deadline is None and (self.failures or self.process.poll() is not None):
                deadline = time.monotonic() + _SECONDS_AFTER_FAILURE

    def _take(self, line: str | None) -> None:
        if line is None:
            self._open_pipes -= 1
            return
        try:
            event = EVENT.validate_json(line)
        except ValidationError:
            self.output.append(line.rstrip())
            if not self.failures:  # what follows a failure is torchrun's own traceback
                self.listen(Note(message=re.sub(r"\x1b\[[\d;]*m", "", line.rstrip()), level="debug"))
            return
        if isinstance(event, Failure):
            self.failures.append(event)
        elif isinstance(event, Done):
            self.done = event
        elif isinstance(event, SaveTime):
            self.save_seconds = event.seconds
        else:
            self.training |= isinstance(event, Progress) and event.unit == "step"
            self.listen(event)

    def stop(self) -> None:
        """Let a training engine checkpoint and end by itself."""
        if self.training and not self.failures:
            (self.folder / STOP_FILE).touch()
            listen = self.listen
            began = time.monotonic()

            def tolerant(event: Event) -> None:
                with suppress(Exception):
                    listen(event)

            # Neither a listener that keeps failing nor a second request to stop may cost the checkpoint.
            self.listen = tolerant
            with ignoring_sigterm():
                self.relay(lambda: time.monotonic() - began < stop_seconds(self.save_seconds))

    def error(self) -> FinetuneError:
        # When one rank fails, the others fail on the broken connection; the one with a reason counts.
        if explained := [failure for failure in self.failures if failure.name != EngineCrash.__name__]:
            return explained[0].error
        output = "\n".join(self.output)
        if "SIGKILL" in output or self.process.returncode == -9:
            if memory_kills() > self._memory_kills:
                return OutOfMemory("The system killed the engine (SIGKILL) for lack of memory.")
            return Interrupted("The engine was killed (SIGKILL). Run it again to resume.")
        if self.failures:
            self.listen(Note(message=self.failures[0].traceback or "", level="warning"))
            return EngineCrash(self.failures[0].message)
        if "SIGTERM" in output or "got signal" in output or self.process.returncode in (-2, -15):
            return Interrupted("The engine was stopped by a signal. Run it again to resume.")
        self.listen(Note(message=output, level="warning"))
        return EngineCrash(f"The engine ended with status {self.process.returncode}; its output is in the log.")


def import_ahead() -> None:
    """Have the fork server do its imports now, while this process waits for something else."""
    if server := fork_server.get():
        server.start(environment(SelfTestJob(store=""), {}))


@contextmanager
def _started(
    job: Job, file: Path, variables: dict[str, str], rendezvous: Rendezvous | None
) -> Iterator["subprocess.Popen[str] | Fork"]:
    # A fork could not use CUDA if an import had touched it.
    can_fork = (job.hardware.device, job.hardware.world_size) == ("cpu", 1) and job.action != "ask"
    server = fork_server.get()
    if server and not can_fork:  # the job may need its memory
        server.close()
    with server.fork(file, variables) if server and can_fork else nullcontext() as fork:
        if fork:
            yield fork
            return
    process = subprocess.Popen(
        command(job, file, rendezvous),
        env=variables,
        stdin=subprocess.PIPE if job.action == "ask" else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C comes here alone, and is passed on as a request
    )
    try:
        yield process
    finally:
        stop_trees([process], grace=0)


@contextmanager
def started_engine(
    job: Job, listen: Listen, extra_environment: Mapping[str, str], rendezvous: Rendezvous | None = None
) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory(prefix="prefect-finetune-", ignore_cleanup_errors=True) as name:
        file = Path(name, "job.json")
        file.write_text(job.model_dump_json())
        with _started(job, file, environment(job, extra_environment, rendezvous), rendezvous) as process:
            yield Engine(process, file.parent, listen, job.hardware.save_seconds)


def run_engine(
    job: Job,
    listen: Listen,
    extra_environment: Mapping[str, str] | None = None,
    reason_to_stop: ReasonToStop = lambda: None,
    rendezvous: Rendezvous | None = None,
) -> RawResult:
    """Run a job to its end and return its result.

    If this process is interrupted, or `reason_to_stop` gives one, training saves a checkpoint first.
    """

    def keep_going() -> bool:
        raise_ctrl_c()
        if reason := reason_to_stop():
            raise reason
        return True

    with started_engine(job, listen, extra_environment or {}, rendezvous) as engine:
        try:
            with deferring_ctrl_c() as raise_ctrl_c:
                engine.relay(keep_going)
            with suppress(subprocess.TimeoutExpired):
                engine.process.wait(timeout=1)
        except MachineLost:  # with a node missing, no checkpoint can be made
            raise
        except BaseException:
            engine.stop()
            raise
    if engine.done is None:
        raise engine.error()
    return engine.done.result
