"""A team's installation: `prefect-finetune up`, with its own server."""

import json
import logging
import tomllib
import uuid
from contextlib import contextmanager, suppress

import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, LogFilter

from prefect_finetune.formatting import parse_value
from prefect_finetune.store import open_store
from prefect_finetune.store.access import AwsAccess
from tests.support.environment import STORE
from tests.support.processes import cli, free_ports, params, process_tree, running, wait_for
from tests.support.servers import prepare_home

_PAGE = 200


def password_in(home):
    """As the owner's commands find it."""
    profiles = tomllib.loads((home / "profiles.toml").read_text())
    return profiles["profiles"][profiles["active"]]["PREFECT_API_AUTH_STRING"]


class Site:
    def __init__(self, folder, **settings):
        self.folder = folder
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}/api"
        self.settings = {"PREFECT_HOME": prepare_home(folder / "home"), "PREFECT_API_URL": self.url} | settings
        endpoint = settings.get("AWS_ENDPOINT_URL_S3")
        self.store = open_store(str(settings[STORE]), AwsAccess(client={"endpoint_url": endpoint}))

    @contextmanager
    def up(self, *options):
        log = self.folder / f"up-{uuid.uuid4().hex[:4]}.log"
        start = ["prefect-finetune", "up", "--port", self.port, *options]
        with running(start, log, 60, self.folder, **self.settings | {"PREFECT_API_URL": None}) as process:
            wait_for(lambda: "Ready." in log.read_text() or process.poll() is not None, "up")
            assert process.poll() is None, log.read_text()
            with SyncPrefectClient(self.url, auth_string=self.password) as self.api:
                self.log = log
                self._pid = process.pid
                yield process

    @property
    def password(self):
        return self.settings.get("PREFECT_API_AUTH_STRING") or password_in(self.settings["PREFECT_HOME"])

    def cli(self, *words, **changes):
        return cli(*words, **self.settings | changes)

    def add_target(self, kind, name, **fields):
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}
        return self.cli("target", "add", kind, name, *params(values), "--json").json

    def wait_for_worker(self, pool):
        wait_for(lambda: self.api.read_workers_for_work_pool(pool), f"a worker on {pool}")

    @contextmanager
    def worker_held(self, pool):
        """As on a busy machine. The runs that it has started go on."""
        workers = []
        for process in process_tree(self._pid):
            with suppress(psutil.Error):
                workers += [process] if {"worker", pool} <= set(process.cmdline()) else []
        assert workers
        for worker in workers:
            worker.suspend()
        try:
            yield
        finally:
            for worker in workers:
                worker.resume()

    def start(self, deployment="finetune/glue", **values):
        """As `prefect deployment run`, which test_install.py runs, less its seconds of imports. Returns the id."""
        parameters = {name: parse_value(str(value)) for name, value in values.items()}
        found = self.api.read_deployment_by_name(deployment)
        return self.api.create_flow_run_from_deployment(found.id, parameters=parameters).id

    def finished(self, run_id):
        def final():
            run = self.api.read_flow_run(run_id)
            return run.state.is_final() and run

        return wait_for(final, "the flow run's end", 600)

    def result(self, run_id):
        state = self.finished(run_id).state
        assert state.is_completed(), f"{state}\n{self.logs(run_id)}"
        record = json.loads(self.store.backend.read(f"results/{state.data.storage_key}"))
        return json.loads(record["result"])

    def children(self, run_id):
        below = FlowRunFilter(parent_flow_run_id={"any_": [run_id]})
        return sorted(self.api.read_flow_runs(flow_run_filter=below), key=lambda run: run.created)

    def logs(self, run_id):
        messages = []
        while len(messages) % _PAGE == 0:
            page = self.api.read_logs(LogFilter(flow_run_id={"any_": [run_id]}), _PAGE, len(messages))
            messages += [log.message for log in page]
            if not page:
                break
        return "\n".join(messages)

    def errors(self, run_id):
        found = self.api.read_logs(LogFilter(flow_run_id={"any_": [run_id]}, level={"ge_": logging.ERROR}))
        return [log.message for log in found]

    def artifacts(self, run_id):
        found = self.api.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
        return {artifact.key: artifact.data for artifact in found}
