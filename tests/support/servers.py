"""Real servers on loopback: Prefect, S3 and moto."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import boto3
import sqlalchemy
from botocore.exceptions import BotoCoreError, ClientError
from filelock import FileLock

from tests.support import missing
from tests.support.environment import ROOT
from tests.support.processes import free_ports, responds, running, wait_for


@contextmanager
def _prefect_server(home, **settings):
    (port,) = free_ports(1)
    start = ["prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"]
    with running(start, home / "server.log", PREFECT_HOME=home, PREFECT_API_URL=None, **settings):
        url = f"http://127.0.0.1:{port}/api"
        wait_for(lambda: responds(f"{url}/health"), "the Prefect server")
        yield url


def _home_on_postgres(home, server):
    url = sqlalchemy.make_url(server).set(database=f"prefect_{uuid.uuid4().hex}", drivername="postgresql+asyncpg")
    with sqlalchemy.create_engine(server, isolation_level="AUTOCOMMIT").connect() as connection:
        connection.exec_driver_sql(f"create database {url.database}")
    home.mkdir(parents=True, exist_ok=True)
    setting = f'PREFECT_SERVER_DATABASE_CONNECTION_URL = "{url.render_as_string(hide_password=False)}"'
    (home / "profiles.toml").write_text(f'active = "tests"\n[profiles.tests]\n{setting}\n')
    return home


def prepare_home(home):
    """Give it the database that a server's first start leaves, which halves the time of its next."""
    if server := os.environ.get("FINETUNE_TEST_POSTGRES"):
        return _home_on_postgres(home, server)
    model = ROOT / ".pytest_cache" / f"prefect-{version('prefect')}"
    model.parent.mkdir(exist_ok=True)
    with FileLock(f"{model}.lock"):
        if not model.exists():
            first = Path(tempfile.mkdtemp(dir=model.parent))
            with _prefect_server(first):
                pass
            first.rename(model)
    shutil.copytree(model, home, dirs_exist_ok=True)
    return home


def prefect_server(folder, **settings):
    return _prefect_server(prepare_home(folder), **settings)


@contextmanager
def moto_server(folder):
    (port,) = free_ports(1)
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], folder / "moto.log"):
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: responds(f"{url}/moto-api/data.json"), "moto")
        yield url


@contextmanager
def s3_server(folder):
    """SeaweedFS, with a bucket named `tests`."""
    if not shutil.which("weed"):
        missing("SeaweedFS (weed) is not installed")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.port.iceberg": 0}
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 256, "volume.max": 50, **ports}
    with running(["weed", "server", *(f"-{name}={value}" for name, value in options.items())], folder / "weed.log"):
        url = f"http://127.0.0.1:{ports['s3.port']}"
        wait_for(lambda: responds(url), "SeaweedFS")
        client = boto3.client("s3", endpoint_url=url)

        def takes_writes():
            with suppress(BotoCoreError, ClientError):
                client.create_bucket(Bucket="tests")
            with suppress(BotoCoreError, ClientError):
                return client.put_object(Bucket="tests", Key="ready", Body=b"yes")

        wait_for(takes_writes, "a bucket")
        yield url


@contextmanager
def postgres_server():
    """Gives its URL. It refuses to run as root, and so needs a folder that another user can reach."""
    if not (initdb := shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)):
        missing("PostgreSQL is not installed")
    user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.getuid() == 0 else []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)
        (port,), data, programs = free_ports(1), Path(folder, "data"), Path(initdb).resolve().parent
        options = ["--username=tests", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run([*user, initdb, *options, data], check=True, capture_output=True, cwd=folder)
        start = [*user, programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", folder]
        with running(start, Path(folder, "log")):
            ready = [programs / "pg_isready", "--quiet", "-h", "127.0.0.1", "-p", str(port)]
            wait_for(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL")
            yield f"postgresql+psycopg2://tests@127.0.0.1:{port}/postgres"


def artifacts(api, result):
    from prefect.client.schemas.filters import FlowRunFilter

    found = api.read_artifacts(flow_run_filter=FlowRunFilter(name={"any_": [result["run"]]}))
    return {artifact.key: artifact.data for artifact in found}


def events(api, prefix, name=None):
    """Those whose name starts so, oldest first. `name` is that of their resource."""
    wanted = {"event": {"prefix": [prefix]}, "order": "ASC"}
    wanted |= {"resource": {"labels": {"prefect.resource.name": name}}} if name else {}
    page = api._client.post("/events/filter", json={"filter": wanted}).json()
    found = page["events"]
    while page["next_page"]:
        page = api._client.get(page["next_page"]).json()
        found += page["events"]
    return found
