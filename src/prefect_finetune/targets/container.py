"""What all containers have in common."""

import inspect
import ipaddress
from abc import ABC
from collections.abc import Iterator
from urllib.parse import urlsplit

from prefect.settings.models.server.root import ServerSettings
from pydantic import BaseModel, Field

from prefect_finetune.targets.base import RemoteTarget

# The workers' own command starts a supervisor, which dies of SIGTERM before the job can checkpoint.
COMMAND = "python -m prefect.engine"

API_SECRETS = ("PREFECT_API_KEY", "PREFECT_API_AUTH_STRING", "PREFECT_CLIENT_CUSTOM_HEADERS")

# A worker copies its own settings into the container, where these point at things that do not exist.
_WORKER_ONLY = (
    "PREFECT_HOME",
    "PREFECT_PROFILES_PATH",
    "PREFECT_LOGGING_CONFIG_PATH",
    "PREFECT_RESULTS_LOCAL_STORAGE_PATH",
)


def _variables(group: type[BaseModel]) -> Iterator[str]:
    for name, field in group.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from _variables(field.annotation)
        else:
            yield f"{group.model_config.get('env_prefix')}{name}".upper()


def container_environment(api_url: str | None, extra: dict[str, str]) -> dict[str, str | None]:
    """The `env` job variable. None removes a variable. The worker may have any of the server's settings."""
    withheld = [*_WORKER_ONLY, *_variables(ServerSettings)]
    environment: dict[str, str | None] = {**dict.fromkeys(withheld), **extra}
    if api_url:
        environment["PREFECT_API_URL"] = api_url
    return environment


def is_private(url: str) -> bool:
    """Whether only some networks can reach it."""
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".lan", ".ts.net"))


def is_loopback(url: str | None) -> bool:
    host = urlsplit(url or "").hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


class ContainerTarget(RemoteTarget, ABC):
    image: str = Field(description="Jobs run in this image, which must have this version of prefect-finetune.")
    shared_memory_mib: int = Field(default=8192, ge=64, description="A container gets this many MiB of /dev/shm.")


class FlowContainerTarget(ContainerTarget, ABC):
    """A target whose containers may run a job's flow, and so need the Prefect API."""

    api_url: str | None = Field(
        default=None, description="A container reaches the Prefect API at this URL. The default is the worker's own."
    )
