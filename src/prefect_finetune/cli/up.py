"""`up`: a server, the deployments, and a worker for each work pool."""

import contextvars
import logging
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from urllib.parse import urlsplit

import httpx
from prefect.client.schemas.objects import BlockDocument
from prefect.context import SyncClientContext
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.cli.output import Output
from prefect_finetune.client.password import chosen_password, require_no_stranger
from prefect_finetune.client.server import OwnServer, answers, loopback_api, require_configured_api, wants_password
from prefect_finetune.coordinator.liveness import LOOK_SECONDS, Reaper
from prefect_finetune.deployments.catalog import deployments
from prefect_finetune.deployments.install import (
    install_blocks,
    install_deployments,
    install_store,
    install_target,
    migrate_targets,
)
from prefect_finetune.errors import FinetuneError, InputError, TargetError, suggest
from prefect_finetune.launch.processes import start_child, stop_trees
from prefect_finetune.report.events import announce_tag
from prefect_finetune.settings import PREFIX, current_settings, prefect_environment
from prefect_finetune.store import Store
from prefect_finetune.store.backend import Entry
from prefect_finetune.store.tags import tag_names
from prefect_finetune.targets.base import LOCAL_POOL, RemoteTarget
from prefect_finetune.targets.container import is_loopback
from prefect_finetune.targets.pool import PoolTarget
from prefect_finetune.targets.saved import InvalidTarget, saved_targets, target_documents, targets_in

_DEFAULT_PORT = 4200
_WATCH_SECONDS = 5
_STOP_SECONDS = 30
_STRAY_SECONDS = 300
_TASK_LOG_LEVEL = "PREFECT_LOGGING_LOGGERS_PREFECT_TASK_RUNS_LEVEL"


class Workers:
    """One worker per pool. Targets added later get theirs too, and one that dies is started again."""

    def __init__(self, only: tuple[str, ...], output: Output) -> None:
        self.only = only
        self.output = output
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._installed: set[tuple[str, str]] = set()
        self._warnings: set[str] = set()
        self._documents: list[BlockDocument] = []
        self._targets: list[RemoteTarget] = []
        self._tags: dict[str, Entry] = {}

    def _keep_running(self, pool: str, extra: dict[str, str]) -> None:
        if worker := self.running.get(pool):
            if worker.poll() is None:
                return
            self.output.line(f"The worker of {pool} ended with status {worker.returncode}; starting it again.")
        settings = current_settings()
        extra = extra | ({_TASK_LOG_LEVEL: "DEBUG"} if self.output.verbose else {})
        environment = {"PREFECT_WORKER_QUERY_SECONDS": "1"} | prefect_environment() | extra
        # Flow runs start in a temporary folder, so they would miss relative paths and a prefect.toml here.
        environment[f"{PREFIX}BASE_FOLDER"] = str(settings.base_folder.resolve())
        environment[f"{PREFIX}EMULATE_GPUS"] = str(settings.emulate_gpus)
        # The setting has become the default block. Without it, editing that block takes effect.
        environment.pop(f"{PREFIX}STORE", None)
        arguments = ["worker", "start", "--pool", pool, "--install-policy", "never"]
        self.running[pool] = start_child("prefect", arguments, environment)

    def _reconcile_target(self, target: PoolTarget) -> None:
        if (target.name, target.pool) not in self._installed:
            install_target(target)
            self._installed.add((target.name, target.pool))
        self._keep_running(target.pool, target.worker_environment())

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            self.output.line(f"Warning: {problem}")

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        """A half-edited block or a busy API must not take running jobs, or other targets, down."""
        try:
            yield
        except (FinetuneError, httpx.HTTPError) as error:
            self._warn_once(str(error))

    def reconcile(self) -> None:
        self._keep_running(LOCAL_POOL, {})
        with self._warning_once():
            documents = target_documents()
            if documents != self._documents:  # each loading of a block is an event in the UI
                targets = targets_in(documents)
                for invalid in (target for target in targets if isinstance(target, InvalidTarget)):
                    self._warn_once(invalid.problem)
                saved = [target for target in targets if isinstance(target, RemoteTarget)]
                self._targets = [target for target in saved if not self.only or target.name in self.only]
                self._documents = documents
            for target in self._targets:
                if isinstance(target, PoolTarget):
                    with self._warning_once():
                        self._reconcile_target(target)

    def _end_strays(self, store: FinetuneStore) -> None:
        for target in self._targets:
            with self._warning_once():
                for name in target.end_strays(store):
                    self.output.line(f"Ended the machine {name}, which had no job and would not have ended itself.")

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        """In a thread of its own, since asking a cloud or waiting for a checkpoint can take minutes."""

        def keep_doing() -> None:
            while True:
                with self._warning_once():
                    chore()
                time.sleep(seconds)

        threading.Thread(target=contextvars.copy_context().run, args=[keep_doing], daemon=True).start()

    def _announce_tags(self, store: Store) -> None:
        """A tag may be moved where no server is at hand."""
        tags = store.backend.listing("tags")
        for name in tag_names(store) if tags != self._tags else ():
            if tags.get(f"{name}.json") != self._tags.get(f"{name}.json"):
                with self._warning_once():
                    announce_tag(store, name)
        self._tags = tags

    def start_chores(self, store: Callable[[], FinetuneStore]) -> None:
        """Announce the moves of tags, and end what dead coordinators leave: their runs, nodes and machines."""
        reaper = Reaper(self.output.line)
        self._repeat(reaper.end_dead_runs, LOOK_SECONDS)
        self._repeat(lambda: reaper.end_orphans(store()), LOOK_SECONDS)
        self._repeat(lambda: self._announce_tags(store().opened), LOOK_SECONDS)
        self._repeat(lambda: self._end_strays(store()), _STRAY_SECONDS)

    def stop(self) -> None:
        stop_trees(list(self.running.values()), _STOP_SECONDS)


def _connect(port: int | None, stack: ExitStack) -> "subprocess.Popen[bytes] | None":
    """Use the configured server, or the user's own on the port, or start one. Returns the one that was started."""
    if configured := get_current_settings().api.url:
        address = urlsplit(configured)
        if port and port != address.port:
            raise InputError(f"--port {port} conflicts with PREFECT_API_URL={configured}. Leave one of them out.")
        if not (is_loopback(configured) and address.scheme == "http" and address.port) or answers(configured):
            require_configured_api()
            return None
        port = address.port
    port = port or _DEFAULT_PORT
    url = loopback_api(port)
    if not answers(url):
        server = OwnServer(port, temporary=False, stack=stack)
        stack.enter_context(server.as_api())
        return server.process
    require_no_stranger(port)
    if not (get_current_settings().api.auth_string and wants_password(url)):
        raise InputError(
            f"A Prefect server that may not be yours is on port {port}. Choose another port with --port, or, if it is "
            f"yours, set PREFECT_API_URL={url}."
        )
    stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
    return None


def _shown_password(output: Output) -> str:
    """Other users may read a log."""
    password = get_current_settings().api.auth_string
    if password and output.stream.isatty():
        return password.get_secret_value()
    return "PREFECT_API_AUTH_STRING, as `prefect config view --show-secrets` shows it"


def serve(port: int | None, targets: tuple[str, ...], output: Output) -> None:
    logging.getLogger("prefect").setLevel(logging.WARNING)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        server = _connect(port, stack)
        stack.enter_context(SyncClientContext.get_or_create())
        install_blocks()
        store = cache(install_store)
        try:
            location = store().uri
        except InputError:  # the chores report it, and the UI is needed to mend it
            location = "none yet"
        migrate_targets()
        names = [target.name for target in saved_targets(with_local=True)]
        if unknown := min(set(targets) - set(names), default=None):
            raise InputError(f'--target: there is none named "{unknown}". {suggest(unknown, names)}')
        install_deployments()
        workers = Workers(targets, output)
        stack.callback(workers.stop)
        workers.reconcile()
        workers.start_chores(store)

        api_url = str(get_current_settings().api.url)
        output.line(f"Store:        {location}")
        output.line(f"Work pools:   {', '.join(workers.running)}")
        output.line(f"Deployments:  {', '.join(entry.full_name for entry in deployments())}")
        output.line(f"Prefect UI:   {api_url.removesuffix('/api') if server else get_current_settings().ui_url}")
        if server and not chosen_password():
            output.line(f"UI password:  {_shown_password(output)}")
        output.line(f"\nIn another terminal:\n  export PREFECT_API_URL={api_url}")
        output.line("  prefect deployment run finetune/demo --watch\n\nReady. Ctrl-C stops what this started.")
        while server is None or server.poll() is None:
            time.sleep(_WATCH_SECONDS)
            workers.reconcile()
        raise TargetError(f"The Prefect server ended. Its log is in {get_current_settings().home}.")
