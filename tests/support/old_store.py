"""The runs behind tests/stores. `python -m tests.support.old_store NEW_FOLDER` adds this version's archive there.

Records name the folder, so choose one that says nothing about you. An archive is never made again or changed.
"""

from tests.support.environment import ROOT, STORE  # isort: skip

import json
import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import PropertyMock, patch

from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from prefect_finetune import __version__
from prefect_finetune.errors import Interrupted
from tests.support.bench import run_here
from tests.support.kinds import SAMPLES, make_seq2seq_model
from tests.support.language import FACT_ROWS, make_language_model
from tests.support.samples import make_data, make_model, write_rows
from tests.support.servers import prefect_server

ARCHIVES = ROOT / "tests/stores"
_GLUE = {"data": "data", "model": "bert", "precision": "fp32", "lr": 3e-3}
RUNS = {
    "first": ("glue", _GLUE | {"max_steps": 1, "tag": "production"}),
    "second": ("glue", _GLUE | {"max_steps": 40, "promote": "production"}),
    "adapter": ("instruct", {"data": "facts.jsonl", "model": "llama", "precision": "fp32", "lora_rank": 2}),
    "predictions": ("predict", {"data": "data/mrpc/test.jsonl", "model": "@production", "tag": "guesses"}),
}
_BASES = {"text": "bert", "tokens": "bert", "embeddings": "bert", "seq2seq": "t5", "preference": "llama"}
RUNS |= {
    kind: (kind, {"data": f"{kind}.jsonl", "model": base, "precision": "fp32", "max_steps": 2} | SAMPLES[kind].options)
    for kind, base in _BASES.items()
}
UNFINISHED = ("glue", _GLUE | {"max_steps": 9})


def start(name, values):
    from prefect_finetune.deployments.catalog import find_deployment

    return find_deployment(name).flow(**values | {"gpus": 0})


def _write():
    make_data(Path("data"), validation=40)
    make_model(Path("bert"))
    make_language_model(Path("llama"), hidden_size=16, intermediate_size=16)
    make_seq2seq_model(Path("t5"))
    write_rows(Path("facts.jsonl"), FACT_ROWS)
    for kind in _BASES:
        write_rows(Path(f"{kind}.jsonl"), SAMPLES[kind].rows(40, 0))
    with patch("prefect_finetune.nodes.local.run_engine", run_here), patch("platform.node", lambda: "host"):
        results = {name: start(*run) for name, run in RUNS.items()}
        stops = PropertyMock(side_effect=[False] * 3 + [True])
        with patch("prefect_finetune.engine.session.Session.stop_requested", stops), suppress(Interrupted):
            start(*UNFINISHED)
    runs = {name: {"run": RUNS[name], "result": result} for name, result in results.items()}
    Path("runs.json").write_text(json.dumps({"finished": runs, "unfinished": UNFINISHED}))


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir()
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as home, prefect_server(Path(home)) as url:
        os.environ[STORE] = "store"
        with temporary_settings({PREFECT_API_URL: url}):
            _write()
            APILogWorker.drain_all()
    with tarfile.open(ARCHIVES / f"{__version__}.tar.xz", "x:xz") as archive:
        archive.add(folder, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
