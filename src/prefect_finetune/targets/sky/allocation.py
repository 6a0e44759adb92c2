"""A job on machines that SkyPilot rents or has left idle: one `sky launch`, followed to its end."""

import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from prefect_finetune.errors import Cancelled, FinetuneError, MachineLost, NoCapacity, TargetError
from prefect_finetune.launch.heartbeat import all_started
from prefect_finetune.launch.node import UNUSABLE_GPUS
from prefect_finetune.store import Store
from prefect_finetune.targets.allocation import Allocation, Request, Status
from prefect_finetune.targets.cluster.shell import cause_in, without_tracebacks
from prefect_finetune.targets.sky.command import Sky, cause_of, plain
from prefect_finetune.targets.sky.keys import Keys
from prefect_finetune.targets.sky.task import MachineSettings, launch_arguments

SAVING_SECONDS = 900
"""Between a job's deadline and the end of its keys."""
_FAILED = 100
_CANCELLED = 103
_SUBMITTED = "Job submitted"
_ADVICE = "📋 Useful Commands"
_EXIT_SECONDS = 60


def loss_record(placement: dict[str, str]) -> str:
    return f"sky/lost/{placement['cluster'].rpartition('-')[0]}.json"


class SkyAllocation(Allocation):
    def __init__(self, sky: Sky, request: Request, store: Store, settings: MachineSettings, keys: Keys | None) -> None:
        """Starts the launch."""
        self._sky = sky
        self._request = request
        self._store = store
        self._started = False
        self._shown = 0
        self._folder = tempfile.TemporaryDirectory(prefix="finetune-sky-")
        deadline = time.time() + settings.most_seconds
        if keys:
            deadline = min(deadline, keys.expiry - SAVING_SECONDS)
        words = launch_arguments(request, settings, deadline, Path(self._folder.name))
        # SkyPilot takes a secret's value from its environment, and leaves it out of what it shows and records.
        secrets = keys.access.to_environment() if keys else {}
        with Path(self._folder.name, "log").open("wb") as log:
            self._launch = sky.start(*words, *(f"--secret={name}" for name in secrets), output=log, secrets=secrets)

    @property
    def _cluster(self) -> str:
        return self._request.placement["cluster"]

    @property
    def _output(self) -> str:
        return plain(Path(self._folder.name, "log").read_text(errors="replace")).partition(_ADVICE)[0]

    def status(self) -> Status:
        ended = self._launch.poll()
        with suppress(FinetuneError):  # a store that is out of reach ends no job
            self._started = self._started or all_started(self._store, self._request.token, self._request.compute.nodes)
        if ended in (0, _FAILED, _CANCELLED) or (ended and not self._started):
            return Status("stopped", self._error(ended))
        if self._started:  # any other ending is of the connection, and the nodes' heartbeats tell whether they live
            return Status("placed", detail=f"On {self._cluster}")
        doing = "The job is starting on" if _SUBMITTED in self._output else "SkyPilot is preparing"
        return Status("waiting", detail=f"{doing} {self._cluster}")

    def _error(self, status: int | None) -> FinetuneError | None:
        output = self._output
        if status == _CANCELLED:
            return Cancelled(f"Someone cancelled the job on {self._cluster}. Run it again to resume.")
        if self._started:
            return MachineLost(f"The job's process on {self._cluster} has ended.")
        if status == _FAILED:
            own = re.split(r"ERROR: Job \d|.*Job finished", output.partition(_SUBMITTED)[2])[0]
            cause = cause_in(re.sub(r"^\(.*?pid=.*?\) ", "", own, flags=re.MULTILINE))
            if unusable := re.search(f"{UNUSABLE_GPUS}.*", own):  # each host of a marketplace has its own driver
                return NoCapacity(unusable[0])
            return TargetError(f"The job did not start on {self._cluster}: {cause}")
        if "ResourcesUnavailableError" in output or _SUBMITTED in output:
            return NoCapacity(f"SkyPilot got no machine, or lost it at once: {cause_of(output)}")
        return TargetError(f"`sky launch` failed: {cause_of(output)}")

    def new_output(self) -> str:
        output = self._output
        start = self._shown
        self._shown = output.rfind("\n") + 1
        return without_tracebacks(output[start : self._shown])

    def release(self) -> bool:
        """Leave the machines to the next job if this one ended in good order, and otherwise end them now."""
        with suppress(subprocess.TimeoutExpired):
            self._launch.wait(_EXIT_SECONDS if self._started else 0)
        self._launch.kill()
        failed = self._launch.wait() != 0
        self._folder.cleanup()
        if failed and self._started and "spot" in self._request.placement:
            with suppress(FinetuneError):
                self._store.write_record(loss_record(self._request.placement), {"at": time.time()})
        if failed:
            self._sky.end([self._cluster])
        return True
