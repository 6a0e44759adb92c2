"""Finding a Prefect API, or starting one on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from filelock import FileLock
from prefect.client.orchestration import get_client
from prefect.context import SyncClientContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from prefect_finetune.client.password import (
    chosen_password,
    in_profile,
    make_private,
    new_password,
    require_no_stranger,
)
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.launch.processes import start_child, stop_trees
from prefect_finetune.settings import prefect_environment
from prefect_finetune.targets.container import is_loopback

_START_SECONDS = 180
# Saving a block registers its type, so a temporary server need not import every plugin to find them.
_TEMPORARY = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}


def loopback_api(port: int) -> str:
    return f"http://127.0.0.1:{port}/api"


def answers(api_url: str) -> bool:
    """Whether an API on loopback is up."""
    try:
        return httpx.get(f"{api_url}/health", timeout=5, trust_env=False, verify=False).json() is True
    except (httpx.HTTPError, ValueError):
        return False


def wants_password(api_url: str) -> bool:
    return httpx.get(f"{api_url}/admin/version", timeout=5, trust_env=False).status_code == httpx.codes.UNAUTHORIZED


def require_configured_api() -> None:
    url = get_current_settings().api.url
    port = urlsplit(str(url)).port
    if is_loopback(url) and port:
        require_no_stranger(port)
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise TargetError(
                f"Cannot reach the Prefect API at {client.api_url} ({error}). "
                "Start it with `prefect-finetune up`, or unset PREFECT_API_URL to run without a server."
            )


def _claim_port(port: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"Port {port} cannot be used ({error.strerror}). Choose another with --port.") from None
        return int(probe.getsockname()[1])


def _server_environment(port: int, password: str) -> dict[str, str]:
    """A user's own settings win. The UI's page may have come by either name of this machine."""
    defaults = {
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port},http://localhost:{port}",
    }
    own = {"PREFECT_API_URL": loopback_api(port), "PREFECT_API_AUTH_STRING": password}
    return defaults | prefect_environment() | own | {"PREFECT_SERVER_API_AUTH_STRING": password}


class OwnServer:
    """A server on the database in the Prefect home. Making one starts it, and `stack` ends it. Port 0 is any."""

    def __init__(self, port: int, temporary: bool, stack: ExitStack) -> None:
        home = Path(get_current_settings().home)
        home.mkdir(parents=True, exist_ok=True)
        database = get_current_settings().server.database.connection_url
        if not database or str(home / "prefect.db") in database.get_secret_value():  # with the blocks' secrets in it
            make_private(home / "prefect.db")
        self._temporary = temporary
        self._log_file = home / "finetune-server.log"
        self._password = chosen_password() or new_password()
        # Servers that start together on a new database would each try to create its tables.
        self._starting = FileLock(home / "finetune-server.lock")
        stack.enter_context(self._starting)
        self._port = _claim_port(port)
        self.process = self._start()
        stack.callback(stop_trees, [self.process], 10)

    def _start(self) -> "subprocess.Popen[bytes]":
        arguments = ["server", "start", "--host", "127.0.0.1", "--port", str(self._port)]
        environment = _server_environment(self._port, self._password)
        if self._temporary:
            # As Prefect's own temporary server: no UI, no scheduler, no analytics.
            arguments += ["--no-ui", "--analytics-off"]
            environment |= _TEMPORARY
        module = "prefect" if self._temporary else "prefect_finetune.client.retrying_server"
        with self._log_file.open("a") as log:
            return start_child(module, arguments, environment, log)

    def _wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not answers(loopback_api(self._port)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                cause = "".join(self._log_file.read_text(errors="replace").strip().splitlines()[-1:])
                raise TargetError(f"The Prefect server did not start: {cause} Its log is {self._log_file}.")
            time.sleep(0.05)
        self._starting.release()

    @contextmanager
    def as_api(self) -> Iterator[None]:
        """Wait until it answers, and make it this process's API."""
        self._wait()
        settings: dict[Any, str] = {PREFECT_API_URL: loopback_api(self._port), PREFECT_API_AUTH_STRING: self._password}
        is_for_others_too = not (self._temporary or chosen_password())
        with temporary_settings(settings), in_profile(self._password) if is_for_others_too else nullcontext():
            try:
                yield
            finally:
                # Logs and task states are sent in the background, and need the server until they are through.
                EventsWorker.drain_all(timeout=10)
                APILogWorker.drain_all(timeout=10)


@contextmanager
def _connected(server: OwnServer | None) -> Iterator[None]:
    if not server:
        require_configured_api()
    with server.as_api() if server else nullcontext(), SyncClientContext.get_or_create():  # making one takes a while
        yield


@contextmanager
def starting_api() -> Iterator[AbstractContextManager[None]]:
    """Yield `prefect_api`, to be entered later. A temporary server starts meanwhile, if one is needed."""
    with ExitStack() as stack:
        yield _connected(None if get_current_settings().api.url else OwnServer(0, temporary=True, stack=stack))


@contextmanager
def prefect_api() -> Iterator[None]:
    """The configured API or, without one, a temporary server whose runs the UI of `up` shows too."""
    with starting_api() as api, api:
        yield
