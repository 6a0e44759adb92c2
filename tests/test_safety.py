"""Under the default settings nothing is lost, nothing leaks, and no bill is open-ended."""

import json
import os
import signal
import sqlite3
import stat
import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from unittest.mock import Mock

import pytest
from prefect.settings import PREFECT_CLOUD_API_URL, temporary_settings
from prefect.settings.models.root import Settings
from sqlalchemy import create_engine

from prefect_finetune.blocks import FinetuneStore, LocalTarget
from prefect_finetune.client import password
from prefect_finetune.client.transfer import save_report
from prefect_finetune.data import sql
from prefect_finetune.errors import InputError, printable
from prefect_finetune.flows import auto, download, finetune
from prefect_finetune.run import Run
from prefect_finetune.spec.compute import Budget
from prefect_finetune.store import open_store
from prefect_finetune.store.tags import read_tag, set_tag
from prefect_finetune.targets.container import container_environment
from prefect_finetune.targets.ecs.block import EcsTarget
from prefect_finetune.targets.sky.block import SkyTarget
from prefect_finetune.targets.ssh.block import SshTarget
from tests.support.http import serving
from tests.support.processes import wait_for
from tests.support.samples import save
from tests.support.servers import artifacts

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select {} from n"


@pytest.fixture
def query(tmp_path):
    """Runs a query on a SQLite file, which must be as it was afterwards."""
    with closing(sqlite3.connect(file := tmp_path / "tickets.db")) as database:
        database.executescript("create table tickets (text, label); insert into tickets values ('a; drop', 'x')")
    before = file.read_bytes()

    def query(text):
        sql.export_rows(create_engine(f"sqlite:///{file}", isolation_level="AUTOCOMMIT"), text, tmp_path / "out", True)
        return (tmp_path / "out").read_text()

    yield query
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    "text",
    [
        "drop table tickets",
        "with old as (select 1) delete from tickets",
        "with old as (select 1) update tickets set label = 'y' returning *",
        "select 1; drop table tickets",
        "/* select */ pragma user_version = 3",
        "vacuum",
    ],
)
def test_a_query_changes_no_database(query, text):
    with pytest.raises(InputError, match="only reads"):
        query(text)


def test_a_query_may_have_comments_and_quote_any_words(query):
    assert query("-- it's new\nselect text from tickets where text = 'a; drop';\n") == '{"text": "a; drop"}\n'


def test_an_endless_result_is_refused_and_an_endless_query_can_be_interrupted(query, monkeypatch, request):
    monkeypatch.setattr(sql, "MAX_ROWS", 1000)
    with pytest.raises(InputError, match="over the limit of 1,000 rows"):
        query(ENDLESS.format("i"))
    # A process that a shell starts in the background ignores SIGINT.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    threads = set(threading.enumerate())
    threading.Timer(0.5, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        query(ENDLESS.format("count(*)"))
    wait_for(
        lambda: not [each for each in set(threading.enumerate()) - threads if "export" in each.name], "its end", 30
    )


def test_a_used_name_keeps_the_earlier_runs_report(glue, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune.glue, "flow_run_name", "nightly")
    first, second = glue(max_steps=1), glue(max_steps=2)
    for reference, result in {first["model"]["id"]: first, second["model"]["id"]: second, "nightly": second}.items():
        page = Path(save_report(reference, tmp_path / f"{reference}.html")["path"]).read_text()
        assert page == Path(result["report"]).read_text()
        assert result["model"]["id"] in page


def test_a_models_tag_does_not_move_to_a_dataset(glue, data, store):
    made, opened = glue(tag="production"), open_store(str(store))
    with pytest.raises(InputError, match="tag --delete production"):
        download.dataset(data=str(data), tag="production")
    with pytest.raises(InputError, match="not for one of the datasets"):
        set_tag(opened, "production", f"datasets/{made['dataset']['id']}")
    assert read_tag(opened, "production").artifact == f"models/{made['model']['id']}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:p@ss@host/a.csv?sig=1&k=2 today", "at https://***@host/a.csv?*** today"),
        ("'data=postgresql://reader:hush@db/x'", "'data=postgresql://***@db/x'"),
        ("Is s3://bucket/a@b there? Ask me@example.com", "Is s3://bucket/a@b there? Ask me@example.com"),
    ],
)
def test_a_urls_secrets_are_hidden(text, shown):
    assert printable(text) == shown


def test_no_output_has_a_urls_password_or_signature(glue, api, store, tiny_model, tmp_path, caplog):
    save(tmp_path / "rows.csv", lambda words: words[0], 40)
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        address = url.replace("//", "//me:hunter2@") + "/rows.csv?sig=opensesame"
        result = auto.auto(data=address, model=str(tiny_model), gpus=0)
    stored = b"".join(file.read_bytes() for file in store.rglob("*") if file.is_file()).decode(errors="replace")
    said = json.dumps([result, artifacts(api, result)]) + caplog.text + stored
    assert "rows.csv?***" in caplog.text
    assert "hunter2" not in said
    assert "opensesame" not in said


def test_rows_go_into_the_report_and_not_to_prefect_cloud(glue, api, prefect_url, tiny_model, tmp_path):
    data = save(tmp_path / "rows.csv", lambda words: words[0])
    with temporary_settings({PREFECT_CLOUD_API_URL: prefect_url}):
        result = finetune.text(data=data, model=str(tiny_model), gpus=0, max_steps=1, promote="live")
    sent = json.dumps(artifacts(api, result))
    texts = [line.partition(",")[0] for line in Path(data).read_text().splitlines()[1:]]
    assert any(text in Path(result["report"]).read_text() for text in texts)
    assert [text for text in texts if text in sent] == []
    assert "not sent to Prefect Cloud" in sent


@pytest.mark.parametrize(("mode", "expected"), [(None, 0o700), (0o755, 0o700), (0o2770, 0o2770)])
def test_a_new_store_is_private_unless_its_folder_is_for_a_group(tmp_path, mode, expected):
    folder = tmp_path / "store"
    if mode:
        folder.mkdir()
        folder.chmod(mode)
    open_store(str(folder)).write_record("tags/a.json", {})
    assert stat.S_IMODE(folder.stat().st_mode) == expected
    folder.chmod(0o750)
    open_store(str(folder)).write_record("runs/a.json", {})
    assert stat.S_IMODE(folder.stat().st_mode) == 0o750


def test_another_users_server_is_not_used(prefect_url, monkeypatch):
    port = int(prefect_url.removesuffix("/api").rpartition(":")[2])
    assert password._listeners(port) == {os.getuid()}
    password.require_no_stranger(port)
    monkeypatch.setattr(password, "_listeners", lambda _: {os.getuid() + 1})
    with pytest.raises(InputError, match=f"Another user's program listens on port {port}"):
        password.require_no_stranger(port)


def test_a_container_gets_none_of_the_workers_prefect_settings(monkeypatch):
    for name in (
        "SERVER_DOCKET_URL",
        "API_DATABASE_PASSWORD",
        "SERVER_EVENTS_MESSAGING_BROKER",
        "SERVER_API_AUTH_STRING",
        "API_KEY",
        "API_AUTH_STRING",
    ):
        monkeypatch.setenv(f"PREFECT_{name}", "redis://:hush@cache")
    of_the_worker = Settings().to_environment_variables(exclude_unset=True)
    sent = {name: value for name, value in (of_the_worker | container_environment({})).items() if value}
    assert "hush" in str(of_the_worker)
    assert sent == {}


def test_a_node_gets_the_keys_that_a_profile_stands_for_and_not_its_name(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[work]\naws_access_key_id = its-key\naws_secret_access_key = its-secret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    sent = str(SshTarget(hosts=["gpu1"]).request("token", FinetuneStore.at("s3://team")).environment)
    assert "its-secret" in sent
    assert "PROFILE" not in sent
    assert "CREDENTIALS_FILE" not in sent


@pytest.mark.parametrize(
    ("target", "longest"),
    [
        (EcsTarget(cluster="gpus", image="i"), "72h"),
        (SkyTarget(clouds=["gcp"]), "72h"),
        (SshTarget(hosts=["gpu1"], price_per_hour=2), "72h"),
        (SshTarget(hosts=["gpu1"]), None),
        (LocalTarget(), None),
    ],
)
def test_a_rented_machine_stops_after_72_hours_unless_the_run_says_otherwise(target, longest):
    budgets = [Run(Mock(), Mock(), Budget(max_duration=asked), target, Mock()).budget for asked in (None, "100h")]
    assert [each.max_duration for each in budgets] == [longest, "100h"]
