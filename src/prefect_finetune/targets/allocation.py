"""What a coordinator asks of a remote target: the nodes of one attempt, all or none."""

import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from prefect_finetune import __version__
from prefect_finetune.errors import FinetuneError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.plans import Offer


@dataclass(frozen=True)
class Request:
    """What one attempt asks for, and what its nodes need to know."""

    token: str
    store_uri: str
    compute: Compute = field(default_factory=lambda: Compute(gpus=0))
    offer: Offer = field(default_factory=lambda: Offer(instance=""))
    name: str = ""
    """What people see it as."""
    emulate_gpus: bool = False
    silence_seconds: float = 120
    port: int = 0
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def placement(self) -> dict[str, str]:
        return self.offer.placement

    def placed(self, **placement: str) -> Self:
        """Return the request with what the target has set aside for it."""
        return replace(self, offer=self.offer.model_copy(update={"placement": self.placement | placement}))

    def node_token(self, node: int) -> str:
        return f"{self.token}-{node}" if node else self.token

    def node_command(self, *more: str) -> str:
        """Return what follows `python` in the command that starts a node."""
        options = {
            "store": self.store_uri,
            "token": self.token,
            "version": __version__,
            "silence": self.silence_seconds,
            "port": self.port,
        }
        words = [f"--{name}={value}" for name, value in options.items()]
        return shlex.join(["-P", "-m", "prefect_finetune.launch.node", *words, *more])


@dataclass(frozen=True)
class Status:
    state: Literal["queued", "waiting", "placed", "stopped"]
    """A queued request waits for its turn, and a waiting one for machines, which may never come."""
    error: FinetuneError | None = None
    """Why the nodes stopped, if the infrastructure knows. Before they have, why they should be ended now."""
    detail: str = ""
    """Where it stands, in the infrastructure's own words."""
    machine_is_coming: bool = False
    """Whether it waits for a machine that is already being paid for, and so should not move to another offer."""


class Allocation(ABC):
    """Each method may raise `TargetError`, and may then be called again."""

    longest_poll_seconds: ClassVar[float] = 2
    """A scheduler that many share is asked less and less often, up to this."""

    @abstractmethod
    def status(self) -> Status: ...

    def new_output(self) -> str:
        """Return the whole lines that the nodes have written since the last call."""
        return ""

    @abstractmethod
    def release(self) -> bool:
        """Ask for all of it to end, and say whether it has."""
