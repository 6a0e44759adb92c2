"""What people type into the UI, and what it shows them."""

import base64
import shlex

import pytest
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import ArtifactSort

from prefect_finetune import api as commands
from prefect_finetune.cli.output import parse_parameters
from prefect_finetune.errors import InputError, LimitReached
from prefect_finetune.flows import finetune
from prefect_finetune.formatting import run_command
from prefect_finetune.report.result import score_table
from prefect_finetune.report.tag_page import page_key
from prefect_finetune.scores.outcomes import Outputs
from prefect_finetune.spec.forms import EvaluateParameters
from prefect_finetune.spec.run_names import descriptive_name, short_name
from prefect_finetune.tasks.own_metrics import own_metrics
from tests.support.environment import EMULATE_GPUS
from tests.support.samples import make_data


@pytest.mark.parametrize("proposed", ["pi5-yed", "alpha-vega", "omicron734-tikal", "mu2-"])
def test_a_name_that_the_form_proposes_gets_the_data_and_the_model(proposed):
    name = descriptive_name(proposed, {"data": "tickets.csv", "model": "org/tiny"})
    assert name == f"tickets_tiny_{proposed}"
    assert short_name(name) == proposed


def test_a_box_loses_its_last_newline_unless_it_holds_a_prompt():
    typed = {"data": "rows.csv\n", "tag": "live\r\n", "text_columns": ["source\n"], "prefix": "Translate:\n"}
    values = finetune.seq2seq.validate_parameters(typed)
    assert {name: values[name] for name in typed} == {
        "data": "rows.csv",
        "tag": "live",
        "text_columns": ["source"],
        "prefix": "Translate:\n",
    }


def test_a_printed_command_gives_the_values_that_it_was_printed_from():
    values = {"tag": "1.10", "revision": "true", "data": "my rows.csv", "subset": "7", "lr": 1e-05, "columns": ["a"]}
    assert parse_parameters(shlex.split(run_command("text", values))[4::2]) == values


def test_a_missing_interval_has_a_reason():
    metrics = {"validation": {"rows": 4, "accuracy": 0.5, "f1": 1.0, "macro_f1": None, "micro_f1": 0.1}}
    intervals = {"validation": {"accuracy": [0.2, 0.8], "f1": None, "macro_f1": None}}
    assert {row["metric"]: row["95% interval"] for row in score_table("text", metrics, intervals, {}, {})} == {
        "accuracy": "0.200 to 0.800",
        "f1": "none: no spread in these rows",
        "macro_f1": "none: no score",
        "micro_f1": "none: not kept by row",
    }


def test_too_many_emulated_gpus_get_advice_that_names_gpus(glue, monkeypatch):
    monkeypatch.setenv(EMULATE_GPUS, "true")
    monkeypatch.setattr("prefect_finetune.targets.local.block.ram_mib", lambda: 8000)
    with pytest.raises(InputError, match="gpus=1") as refusal:
        glue(gpus=64, batch_size=64)
    assert "processes=1" not in str(refusal.value)


@pytest.mark.parametrize("hang", ["time.sleep(600)", "re.match('(a+)+$', 'a' * 60 + 'b')"])
def test_a_metric_that_hangs_is_stopped_by_max_duration(tmp_path, hang):
    (tmp_path / "mine.py").write_text(f"import re, time\ndef slow(inputs, references, outputs):\n    {hang}\n")
    p = EvaluateParameters(model="m", metrics=[f"{tmp_path}/mine.py:slow"], max_duration="1s")
    with pytest.raises(LimitReached, match="metrics: they did not end within max_duration=1s"):
        own_metrics(p, None)["slow"].outcomes(Outputs([0], ["text"], ["a"], ["a"]))


def test_a_tags_page_follows_every_move_and_verdict(glue, api, tmp_path):
    def newest(key):
        own = ArtifactFilter(key={"any_": [key]})
        return api.read_artifacts(artifact_filter=own, sort=ArtifactSort.CREATED_DESC, limit=1)[0]

    def events():
        return [line.split(" | ")[1] for line in newest(key).data.splitlines() if line.startswith("| 2")]

    key = page_key("Router_v1")
    data = str(make_data(tmp_path / "rows", validation=40))
    good = glue(data=data, promote="Router_v1", max_steps=40, lr=3e-3)["model"]["id"]
    poor = glue(data=data, promote="Router_v1", max_steps=1)["model"]["id"]
    assert newest(key).description == f"The tag Router_v1 stands for models/{good}"
    assert events() == ["rejected", "promoted"]

    commands.tag(poor, "Router_v1")
    assert newest(key).description == f"The tag Router_v1 stands for models/{poor}"
    commands.undo_tag("Router_v1")
    assert newest(key).description == f"The tag Router_v1 stands for models/{good}"
    assert events() == ["undone", "set", "rejected", "promoted"]
    picture = base64.b64decode(newest(f"{key}-scores").data.removeprefix("data:image/png;base64,"))
    assert picture.startswith(b"\x89PNG")
    (tmp_path / "scores.png").write_bytes(picture)
    assert key != page_key("router-v1")
