"""What a person sees in a terminal, and what a program sees in a pipe."""

import os
import pty
import re
import shlex
import subprocess
import threading
from contextlib import suppress

import psutil
import pytest
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelling

from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.cli import main
from prefect_finetune.store import open_store
from tests.support.environment import STORE
from tests.support.processes import CONTROL_CODES, cli, environment, params, running, wait_for
from tests.support.reference import commands_of
from tests.support.servers import prefect_server
from tests.support.shelf import Shelf


def imports_of(done):
    assert done.status == 0, done.err
    return set(re.findall(r"^import time:.*\| +([\w.]+)$", done.err, re.MULTILINE))


@pytest.mark.parametrize(("path", "command"), list(commands_of(main)))
def test_every_commands_help_has_an_example_that_parses(path, command):
    examples = [line.strip() for line in command.help.splitlines() if line.strip().startswith(path)]
    assert examples
    for example in examples:
        command.make_context(path, shlex.split(example.removeprefix(path), comments=True))


@pytest.mark.parametrize("words", [["--help"], ["ls"], ["inspect", "mrpc/train.jsonl"]])
def test_the_light_commands_import_no_torch_and_start_no_server(data, tmp_path, words):
    imported = imports_of(cli(*words, cwd=data, PREFECT_HOME=tmp_path, PYTHONPROFILEIMPORTTIME=1))
    assert "click" in imported
    assert not imported & {"torch", "transformers", "prefect_aws", "prefect_finetune.client.server"}
    assert not (tmp_path / "prefect.db").exists()


@pytest.mark.skipif("FINETUNE_TEST_POSTGRES" in os.environ, reason="this is about the SQLite file")
def test_ls_finds_the_default_stores_block_without_a_server(tmp_path):
    home = {"PREFECT_HOME": tmp_path / "home", "PREFECT_API_URL": None, STORE: None, "PYTHONPROFILEIMPORTTIME": 1}
    rows, folder = Shelf(open_store(str(tmp_path / "elsewhere"))).dataset(), tmp_path / "home/finetune"
    with prefect_server(tmp_path / "home") as url, temporary_settings({PREFECT_API_URL: url}):
        folder.mkdir()
        FinetuneStore().save("default")
        assert cli("ls", **home).out == f"0 in {folder}\n"
        assert "sqlalchemy" not in imports_of(cli("ls", **home)), "the answer is remembered"
        FinetuneStore(folder=str(tmp_path / "elsewhere")).save("default", overwrite=True)

    done = cli("ls", "--json", **home)

    assert [each["id"] for each in done.json["artifacts"]] == [rows.id]
    assert not imports_of(done) & {"torch", "prefect_finetune.client.server"}


class Terminal:
    def __init__(self, *words):
        self.keyboard, other = pty.openpty()
        start, self.screen = ["setsid", "--ctty", "prefect-finetune", *words], ""
        self.process = subprocess.Popen(start, stdin=other, stdout=other, stderr=other, env=environment(TERM="xterm"))
        os.close(other)
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with suppress(OSError):
            while text := os.read(self.keyboard, 4096):
                self.screen += text.decode(errors="replace")


def test_a_cancel_in_the_ui_stops_a_run_that_no_worker_started(api, store, data, tiny_model, tmp_path):
    words = ["run", "glue", *params({"data": data, "model": tiny_model, "gpus": 0, "max_steps": 10**6})]
    with running(["prefect-finetune", *words], log := tmp_path / "log") as process:
        wait_for(lambda: "of 1,000,000" in log.read_text() or process.poll() is not None, "a step")
        runs = api.read_flow_runs(flow_run_filter=FlowRunFilter(state={"type": {"any_": ["RUNNING"]}}))
        (run,) = (each for each in runs if each.parameters.get("data") == str(data))

        api.set_flow_run_state(run.id, Cancelling())

        assert process.wait(120) == 1
    assert api.read_flow_run(run.id).state.is_cancelled()
    assert "Saved a checkpoint at step" in log.read_text()
    assert log.read_text().endswith("The run was cancelled. Run it again to resume from its last checkpoint.\n")


def test_ctrl_c_saves_and_ends_all_and_a_pipe_then_gets_plain_text(api, store, data, tiny_model):
    words = ["run", "glue", *params({"data": data, "model": tiny_model, "gpus": 0, "max_steps": 10**6})]
    terminal = Terminal(*words)
    try:
        wait_for(lambda: "of 1,000,000" in terminal.screen or terminal.process.poll() is not None, "a step")
        started = psutil.Process(terminal.process.pid).children(recursive=True)
        os.write(terminal.keyboard, b"\x03")
        status = terminal.process.wait(120)
    finally:
        terminal.process.kill()
        print(terminal.screen[-4000:])
    terminal.reader.join()

    assert status == 1
    assert started
    assert psutil.wait_procs(started, timeout=5)[1] == []
    assert "━" in terminal.screen, "a terminal gets a bar"
    assert terminal.screen.rstrip().endswith("Stopped. The same command continues from where it got to.")
    assert not re.search("Traceback|LOAD REPORT|Warning:.*deprecat|Beginning flow run", terminal.screen)
    (step,) = re.findall(r"Saved a checkpoint at step (\d+)", terminal.screen)
    (run,) = api.read_flow_runs(
        sort=FlowRunSort.START_TIME_DESC,
        limit=1,
        flow_run_filter=FlowRunFilter(state={"type": {"any_": ["CANCELLED", "CRASHED"]}}),
    )
    assert run.state.is_cancelled()
    assert f"Step {int(step):,} is saved" in run.state.message

    again = cli("plan", *words[1:], "--json")
    assert again.json["resumes_from_step"] == int(step)
    assert not CONTROL_CODES.search(again.out + again.err)
