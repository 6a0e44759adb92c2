"""Keeping a server on loopback to its owner. Every user of the machine can reach it, and so can a web page."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect.settings import PREFECT_API_AUTH_STRING, get_current_settings, update_current_profile

from prefect_finetune.errors import InputError

_MADE_UP = "finetune-up:"
_LISTENING = "0A"


def chosen_password() -> str | None:
    """Return the password that the user has set, for the server or else for its clients."""
    settings = get_current_settings()
    secret = settings.server.api.auth_string or settings.api.auth_string
    password = secret.get_secret_value() if secret else None
    return None if not password or password.startswith(_MADE_UP) else password


def new_password() -> str:
    return _MADE_UP + secrets.token_urlsafe(24)


def make_private(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        file.touch(0o600)
    with suppress(PermissionError):  # it is another user's, in a home that a team shares
        file.chmod(0o600)


@contextmanager
def in_profile(password: str) -> Iterator[None]:
    """Let the user's other commands find the password, for as long as it is good.

    A command would show it to whoever has the port later, so no two servers get the same.
    """
    make_private(Path(str(get_current_settings().profiles_path)))
    update_current_profile({PREFECT_API_AUTH_STRING: password})
    try:
        yield
    finally:
        update_current_profile({PREFECT_API_AUTH_STRING: None})


def _listeners(port: int) -> set[int]:
    """Return the users who listen on a port. Only Linux says."""
    found = set()
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, address, _, state, _, _, _, user, *_ = line.split()
                if state == _LISTENING and int(address.rpartition(":")[2], 16) == port:
                    found.add(int(user))
    return found


def require_no_stranger(port: int) -> None:
    """A server of another user could read all that is sent to it, and have this user's workers run anything.

    Those of root, and those whose password the user has set, are a team's.
    """
    if _listeners(port) - {0, os.getuid()} and not chosen_password():
        raise InputError(
            f"Another user's program listens on port {port}. Choose another port with `up --port`, and point "
            "PREFECT_API_URL at it. If it is your team's server, give it a password and set PREFECT_API_AUTH_STRING."
        )
