"""`up`: a server, the deployments, and a worker for each target."""

import logging
import subprocess
import time
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from prefect_finetune.blocks.targets import LOCAL_POOL, RemoteTarget, saved_targets
from prefect_finetune.cli.output import Output
from prefect_finetune.cli.server import answers, loopback_api, own_server, require_configured_api
from prefect_finetune.deployments.catalog import deployments
from prefect_finetune.deployments.install import (
    install_blocks,
    install_deployments,
    install_target,
    prefect_environment,
)
from prefect_finetune.errors import FinetuneError, InputError, TargetError
from prefect_finetune.launch.processes import start_tethered, stop_trees
from prefect_finetune.settings import PREFIX, current_settings
from prefect_finetune.targets.container import is_loopback

_DEFAULT_PORT = 4200
_WATCH_SECONDS = 5
_STOP_SECONDS = 30


class Workers:
    """One worker per pool. Targets added later get theirs too, and one that dies is started again."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._installed: set[tuple[str, str]] = set()
        self._complaint = ""

    def _keep_running(self, pool: str, extra: dict[str, str]) -> None:
        if worker := self.running.get(pool):
            if worker.poll() is None:
                return
            self.output.line(f"The worker of {pool} ended with status {worker.returncode}; starting it again.")
        settings = current_settings()
        environment = {"PREFECT_WORKER_QUERY_SECONDS": "1"} | extra | prefect_environment()
        # Flow runs start in a temporary folder, so they would miss relative paths and a prefect.toml here.
        environment[f"{PREFIX}BASE_FOLDER"] = str(settings.base_folder.resolve())
        environment[f"{PREFIX}EMULATE_GPUS"] = str(settings.emulate_gpus)
        # The setting has become the default block. Without it, editing that block takes effect.
        environment.pop(f"{PREFIX}STORE", None)
        arguments = ["worker", "start", "--pool", pool, "--install-policy", "never"]
        self.running[pool] = start_tethered("prefect", arguments, environment)

    def tend(self) -> None:
        self._keep_running(LOCAL_POOL, {})
        for target in saved_targets():
            if isinstance(target, RemoteTarget):
                if (target.name, target.pool) not in self._installed:
                    install_target(target)
                    self._installed.add((target.name, target.pool))
                self._keep_running(target.pool, target.worker_environment())

    def keep_tending(self) -> None:
        """As `tend`, but a half-edited block or a busy API must not take running jobs down."""
        try:
            self.tend()
        except (FinetuneError, httpx.HTTPError) as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                self.output.line(f"Warning: {error}")

    def stop(self) -> None:
        stop_trees(list(self.running.values()), _STOP_SECONDS)


def _connect(port: int | None, stack: ExitStack) -> "subprocess.Popen[bytes] | None":
    """Use a server that is there, or start one. Returns the one that was started."""
    if configured := get_current_settings().api.url:
        address = urlsplit(configured)
        if port and port != address.port:
            raise InputError(f"--port {port} conflicts with PREFECT_API_URL={configured}. Leave one of them out.")
        if not (is_loopback(configured) and address.scheme == "http" and address.port) or answers(configured):
            require_configured_api()
            return None
        port = address.port
    port = port or _DEFAULT_PORT
    if answers(loopback_api(port)):
        stack.enter_context(temporary_settings({PREFECT_API_URL: loopback_api(port)}))
        return None
    return stack.enter_context(own_server(port, temporary=False))


def serve(port: int | None, output: Output) -> None:
    logging.getLogger("prefect").setLevel(logging.WARNING)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        server = _connect(port, stack)
        store = install_blocks()
        install_deployments()
        workers = Workers(output)
        stack.callback(workers.stop)
        workers.tend()

        api_url = str(get_current_settings().api.url)
        output.line(f"Store:        {store.uri}")
        output.line(f"Work pools:   {', '.join(workers.running)}")
        output.line(f"Deployments:  {', '.join(entry.full_name for entry in deployments())}")
        output.line(f"Prefect UI:   {api_url.removesuffix('/api') if server else get_current_settings().ui_url}")
        output.line(f"\nIn another terminal:\n  export PREFECT_API_URL={api_url}")
        output.line("  prefect deployment run finetune/demo --watch\n\nReady. Ctrl-C stops what this started.")
        while server is None or server.poll() is None:
            time.sleep(_WATCH_SECONDS)
            workers.keep_tending()
        raise TargetError(f"The Prefect server ended. Its log is in {get_current_settings().home}.")
