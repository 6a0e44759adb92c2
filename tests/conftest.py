from tests.support.environment import FORK_SERVERS, HOME, STORE  # isort: skip

import gc
import json
import os
import shutil
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from prefect_finetune.store import open_store
from tests.support import samples, servers
from tests.support.bench import Bench, run_here
from tests.support.kinds import make_seq2seq_model
from tests.support.language import FACT_ROWS, make_language_model
from tests.support.processes import fork_servers
from tests.support.reading import read
from tests.support.shelf import Shelf

pytest_plugins = ["tests.support.drills"]


def pytest_collection_finish():
    """Collecting garbage would otherwise go over all that torch and Prefect have imported, again and again."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # These take minutes each, and at the end they would leave a worker idle.
    items.sort(key=lambda item: item.path.stem not in ("test_tutorial", "test_upgrade"))
    for item in items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        if {"prefect_url", "s3_url", "site", "cloud"} & set(item.fixturenames) or (parameters or {}).get(
            "shelf"
        ) == "s3":
            item.add_marker("server")


def pytest_configure(config):
    """xdist's workers inherit the variables, and so share the servers."""
    if sys.platform == "linux" and FORK_SERVERS not in os.environ:
        config.add_cleanup((stack := ExitStack()).close)
        os.environ.update(stack.enter_context(fork_servers(HOME)))


@pytest.fixture(autouse=True)
def last_collectives(monkeypatch):
    """Gives, for each rank that has ended well, its last collectives. Every test requires a barrier at their end.

    gloo's collectives block and NCCL's only enqueue, so on GPUs a rank that left after any other would hang its peers.
    """
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("FINETUNE_TEST_COLLECTIVES", folder)

        def read():
            return [json.loads(file.read_text()) for file in Path(folder).iterdir()]

        yield read
        assert [names[-5:] for names in read() if names[-1:] != ["gloo:barrier"]] == []


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return samples.make_model(tmp_path_factory.mktemp("tiny model"))


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    return make_language_model(tmp_path_factory.mktemp("tiny lm"))


@pytest.fixture(scope="session")
def tiny_teacher(tmp_path_factory):
    """Its vocabulary is padded, as that of a family's larger model may be."""
    return make_language_model(
        tmp_path_factory.mktemp("teacher"), hidden_size=32, initializer_range=0.3, vocab_size=272
    )


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    return make_seq2seq_model(tmp_path_factory.mktemp("tiny t5"))


@pytest.fixture(scope="session")
def taught(tmp_path_factory, tiny_lm):
    """A bench, and in its store a model that knows eight answers by heart."""
    bench = Bench(tmp_path_factory.mktemp("taught"))
    return bench, bench.train(bench.conversations(FACT_ROWS), tiny_lm, max_steps=80, lr=5e-3)


@pytest.fixture
def data(tmp_path):
    """35 training, 7 validation and 3 unlabelled rows, shaped as MRPC."""
    return samples.make_data(tmp_path / "the data")


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("FINETUNE_TEST_DATA")):
        pytest.skip("FINETUNE_TEST_DATA does not name a folder with the public data")
    return Path(folder)


@pytest.fixture(scope="session")
def real_glue(real_data):
    return real_data / "glue"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture(scope="session")
def s3_url(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(scope="session", autouse=True)
def _early_s3(request):
    """SeaweedFS holds writes back for its first 20 s, which other tests can use."""
    if shutil.which("weed") and any("s3_url" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("s3_url")


@pytest.fixture
def s3_store(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_url)
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3"])
def shelf(request, tmp_path, monkeypatch):
    """On the store that commands use."""
    uri = request.getfixturevalue("s3_store") if request.param == "s3" else str(tmp_path / "store")
    monkeypatch.setenv(STORE, uri)
    return Shelf(open_store(uri))


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    with servers.prefect_server(tmp_path_factory.mktemp("prefect")) as url:
        yield url


@pytest.fixture
def api(prefect_url, monkeypatch):
    """A client of the server that this process and its children use."""
    from prefect.client.orchestration import get_client
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    with temporary_settings({PREFECT_API_URL: prefect_url}), get_client(sync_client=True) as client:
        yield client
        APILogWorker.drain_all()


@pytest.fixture
def store(monkeypatch):
    """The empty folder that runs use as their store. Its path stays, since saving a new one's block takes seconds."""
    monkeypatch.setenv(STORE, str(folder := HOME.resolve() / "store"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def glue(api, store, data, tiny_model, monkeypatch):
    """Calls the `finetune/glue` flow on small inputs, with the engine in this process."""
    from prefect_finetune.flows.finetune import glue

    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    defaults = {"data": str(data), "model": str(tiny_model), "max_steps": 3, "gpus": 0}
    return lambda **values: glue(**defaults | values)


@pytest.fixture
def here(api, bench, monkeypatch):
    """A bench whose store is that of flows and commands, with the engine in this process."""
    monkeypatch.setenv(STORE, bench.store.uri)
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    monkeypatch.setattr("prefect_finetune.client.transfer.run_engine", run_here)
    return bench


@pytest.fixture
def reads(tmp_path):
    """Saves bytes or text as a file, and reads it."""

    def reads(content, name="rows.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(tmp_path / name, **options)

    return reads
