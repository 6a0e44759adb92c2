"""A wheel and a git URL, each in a clean environment, and the README's commands in the first."""

import csv
import json
import os
import re
import shutil
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

from prefect_finetune.store.artifacts import files_in
from tests.support import missing
from tests.support.environment import EMULATE_GPUS, ROOT
from tests.support.installs import clean_environment, clone, install, must
from tests.support.language import FACT_ROWS
from tests.support.processes import CONTROL_CODES, command, free_ports, running, wait_for
from tests.support.samples import make_data, make_rows, write_rows

pytestmark = [pytest.mark.install, pytest.mark.xdist_group("install")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with a clone, and the wheel that its source distribution gives, also unpacked."""
    folder = tmp_path_factory.mktemp("built")
    must(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone(folder / "clone"))
    zipfile.ZipFile(*folder.glob("*.whl")).extractall(folder / "wheel")
    return folder


def contents(folder):
    return {name: file.read_bytes() for name, file in files_in(folder).items() if not name.endswith(".pyc")}


def test_the_wheel_is_one_package_with_all_its_files(built):
    assert [entry.name for entry in (built / "wheel").iterdir() if entry.suffix != ".dist-info"] == ["prefect_finetune"]
    source = shutil.copytree(ROOT / "src/prefect_finetune", built / "source")  # which follows its links
    assert contents(built / "wheel/prefect_finetune") == contents(source)


def test_a_git_url_installs_what_the_wheel_does(built, tmp_path):
    packages = clean_environment(tmp_path, *built.glob("wheel/*.dist-info"))
    before = set(packages.iterdir())

    install(tmp_path, f"git+{(built / 'clone').as_uri()}")

    added = {each.name for each in set(packages.iterdir()) - before if each.suffix != ".dist-info"}
    assert added - {"__pycache__"} == {"prefect_finetune"}
    assert contents(packages / "prefect_finetune") == contents(built / "wheel/prefect_finetune")
    assert "finetune/glue" in must(tmp_path / "bin/prefect-finetune", "parameters", "glue", "--json", cwd=tmp_path).out


@pytest.fixture
def desk(built, tmp_path, tiny_model, tiny_lm):
    """The files that the README speaks of. A folder goes before a Hub id, so small ones stand for the defaults."""
    clean_environment(tmp_path / ".venv", *built.glob("wheel/*.dist-info"))
    install(tmp_path / ".venv", *built.glob("*.whl"))
    make_data(tmp_path / "nyu-mll/glue")
    shutil.copytree(tiny_model, tmp_path / "bert-base-cased")
    shutil.copytree(tiny_model, tmp_path / "sentence-transformers/all-mpnet-base-v2")
    shutil.copytree(tiny_lm, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    pd.DataFrame(make_rows("sst2", 60)).to_excel(tmp_path / "tickets.xlsx", index=False)
    write_rows(tmp_path / "chats.jsonl", FACT_ROWS)
    (tmp_path / "questions.csv").write_text("prompt\ncat\ndog\n")
    return tmp_path


@pytest.mark.slow
def test_the_readmes_commands(desk):
    (port,), said = free_ports(1), {}
    settings = {"PREFECT_HOME": desk / "home", "PREFECT_API_URL": None, EMULATE_GPUS: "true", "PYTHONPATH": None}
    settings["PATH"] = f"{desk}/.venv/bin:{os.defpath}"
    assert command("python", "-c", "import pytest", **settings).status == 1, "the environment is not clean"

    with ExitStack() as stack:
        for block in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
            earlier = []
            for line in (each.partition("  #")[0].strip() for each in block.splitlines()):
                typed = line.replace("4200", str(port))
                if line.startswith("make "):  # this is `make test`, and the environment is made already
                    recipe = must(*line.split(), "--dry-run", "--no-print-directory", cwd=ROOT).out
                    typed = recipe.splitlines()[-1] * (line == "make demo")
                if line.startswith(("source ", "export ")):
                    earlier.append(typed)
                elif line == "prefect-finetune up":
                    start, log = ["bash", "-ec", "\n".join([*earlier, f"exec {typed} --port {port}"])], desk / "up.log"
                    up = stack.enter_context(running(start, log, 60, desk, **settings))
                    wait_for(lambda: "Ready." in log.read_text() or up.poll() is not None, "up")  # noqa: B023
                else:
                    done = command("bash", "-ec", "\n".join([*earlier, typed]), cwd=desk, **settings)
                    if "Cannot reach the Hub" in done.err:
                        missing("the Hub is out of reach")
                    assert done.status == 0, f"{line}\n{done.out}{done.err}"
                    said[line] = done.out + done.err

    score, baseline = re.search(r"accuracy +(\S+) +\S+ to \S+ .*\) +(\S+)", said["make demo"]).groups()
    assert float(score) > 0.6
    assert baseline == "0.250"
    assert f"Model:       {desk.resolve()}/home/finetune/models/" in said["make demo"]
    assert not re.search(r"Traceback|LOAD REPORT|Warning\b(?!:)", "".join(said.values()))
    assert f"Prefect UI:   http://127.0.0.1:{port}\n" in log.read_text()
    assert "Training for 9 steps on 2 x emulated GPU" in log.read_text()
    assert not re.search("Traceback|LOAD REPORT", log.read_text())
    assert not CONTROL_CODES.search("".join([*said.values(), log.read_text()]))
    assert len(json.loads(Path(desk, "model/config.json").read_text())["id2label"]) == 2
    with (desk / "answers.csv").open(newline="") as answers:
        assert [row["prompt"] for row in csv.DictReader(answers)] == ["cat", "dog"]
