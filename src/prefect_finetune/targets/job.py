"""What supervision needs from a target's infrastructure, beyond what Prefect reports."""

from dataclasses import dataclass
from typing import Literal

from prefect_finetune.errors import FinetuneError, TargetError


@dataclass(frozen=True)
class JobStatus:
    state: Literal["waiting", "placed", "stopped"]
    error: FinetuneError | None = None
    """Why it stopped, if the infrastructure knows. Before it has, why it should be ended now."""
    detail: str = ""
    """Where it stands, in the infrastructure's own words."""
    machine_is_coming: bool = False
    """Whether it waits for a machine that is already being paid for, and so should not move to another offer."""


class RemoteJob:
    """One attempt's container. This base stands for infrastructure that only its worker can see."""

    visible = False

    def status(self, pid: str | None) -> JobStatus | None:
        """Where the container stands, or None if there is none yet. `pid` is the flow run's infrastructure id."""
        return None

    def stop(self, pid: str | None) -> None:
        """Ask the container to stop, if there is one."""

    def start_error(self, message: str) -> FinetuneError:
        """The error behind a worker's report that it could not start the container."""
        return TargetError(f"The worker could not start the job: {message}")
