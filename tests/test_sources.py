"""Data from a real PostgreSQL, from a web server, and from other clouds' buckets."""

import gzip
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from prefect_sqlalchemy import SqlAlchemyConnector
from sqlalchemy import create_engine

from prefect_finetune.blocks.documents import save
from prefect_finetune.data.pinning import Access
from prefect_finetune.deployments.catalog import find_deployment
from prefect_finetune.errors import InputError
from prefect_finetune.sources import pin_data
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.run_names import descriptive_name
from tests.support.bench import rows_of, run_here
from tests.support.kinds import labelled_texts
from tests.support.reading import read
from tests.support.samples import make_model
from tests.support.servers import postgres_server

TICKETS = """
drop table if exists tickets;
create table tickets as select n as id, 'café no. ' || n || ' is 100%: late' as text, (array['bug', 'bill'])[n % 2 + 1]
as label, timestamptz '2026-01-01' + n * interval '1 day' as opened, n * 1.10 as price from generate_series(1, 200) n
"""


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as url:
        yield url


@pytest.fixture
def sql(postgres, api, store):
    """Runs a statement. The block `tickets` leads to the same database."""
    engine = create_engine(postgres, isolation_level="AUTOCOMMIT", execution_options={"no_parameters": True})
    save(SqlAlchemyConnector(connection_info=postgres), "tickets")
    with engine.connect() as connection:
        connection.exec_driver_sql(TICKETS)
        yield connection.exec_driver_sql
    engine.dispose()


def download(query, data="sql://tickets", **values):
    return find_deployment("dataset").flow(data=data, query=query, **values)["dataset"]


def texts(dataset, split):
    return {row["text"] for row in rows_of(dataset["uri"], split)}


def test_a_querys_result_is_cached_in_any_order_and_new_rows_move_none(sql):
    first = download("select * from tickets where text like '%: late' order by id")
    again = download("select * from tickets order by md5(text)")
    sql("insert into tickets (text, label) select 'a new one ' || n, 'bug' from generate_series(1, 50) n")
    grown = download("select * from tickets")

    assert first["cached"] is False
    assert again["cached"] is True
    assert again["id"] == first["id"]
    assert grown["cached"] is False
    assert texts(first, "train") | texts(first, "validation") == {f"café no. {n} is 100%: late" for n in range(1, 201)}
    assert all(texts(first, split) < texts(grown, split) for split in ("train", "validation"))
    newest = download("select * from tickets where id > 0", time_column="opened", validation_fraction=0.01)
    assert texts(newest, "validation") == {f"café no. {n} is 100%: late" for n in (199, 200)}


def test_a_query_is_predicted_in_its_own_order(sql, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    values = {
        "model": str(make_model(tmp_path / "model", ["a", "b"])),
        "output": str(tmp_path / "out.jsonl"),
        "gpus": 0,
    }
    query = "select id, text, price from tickets where id < 12 order by id desc"
    find_deployment("predict").flow(data="sql://tickets", query=query, **values)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [row["id"] for row in rows] == list(range(11, 0, -1))
    assert rows[-1]["price"] == "1.10"


def test_a_bad_query_says_why_and_changes_nothing(sql):
    for query, data, message in [
        ("select * from tikets", "sql://tickets", 'it failed .relation "tikets" does not exist'),
        ("select * from tickets where id < 0", "sql://tickets", "it gives no rows"),
        ("select text, label, label from tickets", "sql://tickets", "share a name"),
        ("delete from tickets returning text, label", "sql://tickets", "only reads"),
        ("with gone as (delete from tickets returning *) select * from gone", "sql://tickets", "only reads"),
        ("select 1; commit; drop table tickets", "sql://tickets", "only reads"),
        ("select * into copied from tickets", "sql://tickets", "only reads"),
        (None, "sql://tickets", "sql://tickets needs one"),
        ("select 1", "sql://other", 'no SQLAlchemy Connector block "other"'),
        ("select 1", "rows.csv", "it needs data=sql://"),
    ]:
        with pytest.raises(InputError, match=message):
            download(query, data)
    assert sql("select count(*) from tickets").scalar() == 200


def content(data):
    return pin_data(DataSource(data=data), Access()).content


def test_a_url_is_pinned_by_its_bytes_and_its_secrets_are_not_shown(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/my%20rows.csv.gz?signature=hush"
        with pytest.raises(InputError, match="cannot read http") as refusal:
            read(url)
        (tmp_path / "my rows.csv.gz").write_bytes(gzip.compress(b"text,label\na,x\nb,y\n"))
        found, before = read(url), content(url)
        assert found.rows == [("a", "x"), ("b", "y")]
        assert content(f"{url}2") == before
        (tmp_path / "my rows.csv.gz").write_bytes(gzip.compress(b"text,label\na,x\nb,z\n"))
        assert content(url) != before
        shown = [
            refusal.value,
            pin_data(DataSource(data=url), Access()).description,
            descriptive_name("a-b", {"data": url}),
        ]
        assert "hush" not in str(shown)
        server.shutdown()


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_folder_in_another_clouds_bucket(scheme, monkeypatch):
    class Bucket(MemoryFileSystem):
        """Stands in for gcsfs and adlfs."""

        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix(f"{scheme}://").strip("/")

    monkeypatch.setitem(_registry, scheme, Bucket)
    bucket, uri = fsspec.filesystem(scheme), f"{scheme}://team/tickets"
    bucket.pipe({f"{uri}/train.csv": b"text,label\na,x\n", f"{uri}/dev.csv": b"text,label\nb,y\n"})
    assert read(uri).splits == {"train": [("a", "x")], "validation": [("b", "y")]}
    assert (before := content(f"{uri}/dev.csv")) == content(f"{uri}/dev.csv")
    bucket.pipe(f"{uri}/dev.csv", b"text,label\nb,z\n")
    assert read(f"{uri}/dev.csv").rows == [("b", "z")]
    assert content(f"{uri}/dev.csv") != before
    with pytest.raises(InputError, match="there is nothing at"):
        read(f"{uri}/absent")


def test_predictions_replace_their_own_table_in_postgresql(sql, here, tiny_model):
    model = here.train(here.of_rows(labelled_texts(20, 0)), tiny_model, max_steps=1)
    source = {"data": "sql://tickets", "query": "select id, text from tickets", "gpus": 0}
    for _ in range(2):
        find_deployment("predict").flow(model=f"@{model.id}", output="sql://tickets/public.routed", **source)
    (tickets,) = sql("select count(*) from tickets").one()
    assert sql('select count(*) from routed join tickets using (id, text) where "p(a)" > 0').one() == (tickets,)
