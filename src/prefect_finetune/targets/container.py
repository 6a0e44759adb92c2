"""What a container may be given, and what it can reach."""

import inspect
import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit

from prefect.settings import Settings
from pydantic import BaseModel


def _variables(group: type[BaseModel]) -> Iterator[str]:
    for name, field in group.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from _variables(field.annotation)
        else:
            yield f"{group.model_config.get('env_prefix')}{name}".upper()


def container_environment(own: dict[str, str]) -> dict[str, str | None]:
    """The `env` job variable. A worker copies each of its Prefect settings, keys and all, unless that is None here."""
    return {**dict.fromkeys(_variables(Settings)), **own}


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
