"""The flows on a real Prefect server: what they make, what they reuse, and what they show."""

import base64
import os
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from prefect.client.schemas import filters

from prefect_finetune.errors import DamagedArtifact, HubError, InputError
from prefect_finetune.flows import download, evaluate
from prefect_finetune.kinds.classify.glue import GLUE
from tests.support.bench import rows_of
from tests.support.environment import EMULATE_GPUS, STORE
from tests.support.processes import wait_for
from tests.support.samples import make_data
from tests.support.servers import artifacts

OFFICIAL = {"cola": {"matthews_correlation"}, "stsb": {"pearson", "spearmanr"}}
OFFICIAL |= {task: {"accuracy", "f1"} for task in ("mrpc", "qqp")}
OFFICIAL |= {task: {"accuracy"} for task in ("mnli", "qnli", "rte", "sst2", "wnli")}


def cached(result):
    return [part for part in ("dataset", "model", "evaluation") if result[part]["cached"]]


@pytest.mark.parametrize("task", GLUE)
def test_every_glue_task(glue, request, tmp_path, task):
    real = "FINETUNE_TEST_DATA" in os.environ
    folder = request.getfixturevalue("real_glue") if real else make_data(tmp_path / "all", task, 40, 20, 20)

    result = glue(task=task, data=str(folder), max_train_rows=32, max_eval_rows=16)

    kinds = ["_matched", "_mismatched"] if task == "mnli" else [""]
    labelled_test = ["test"] if task == "mrpc" and real else []  # the one that GLUE publishes
    assert list(result["metrics"]) == [f"validation{kind}" for kind in kinds] + labelled_test
    for figures in result["metrics"].values():
        assert figures.keys() == {"rows", "loss", *OFFICIAL[task]}
        assert figures["rows"] == 16
        assert all(-1 <= figures[name] <= 1 for name in OFFICIAL[task])
    for kind in kinds:
        guesses = [row["prediction"] for row in rows_of(result["evaluation"]["uri"], f"predictions/test{kind}")]
        assert len(guesses) == 16
        assert all(isinstance(guess, float) if task == "stsb" else guess in GLUE[task].labels for guess in guesses)


def test_the_result_has_the_fixed_keys(glue):
    result = glue()
    assert result["dataset"].keys() >= {"id", "uri", "cached"} <= result["model"].keys()
    fixed = {"steps": 3, "world_size": 1, "device": "cpu", "strategy": "single", "resumed_from_step": None}
    assert result["training"].items() >= fixed.items()
    assert result["training"]["seconds"] > 0
    assert result["training"]["precision"] in ("bf16", "fp32")


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_only_what_changed_is_done_again(glue, request, monkeypatch, caplog, where):
    if where == "s3":
        monkeypatch.setenv(STORE, request.getfixturevalue("s3_store"))
    first = glue()
    assert cached(first) == []
    assert first["model"]["uri"].startswith("s3://") == (where == "s3")

    again = glue(processes=3, micro_batch_tokens=50, checkpoint_steps=1)
    assert cached(again) == ["dataset", "model", "evaluation"]
    assert again["training"] == first["training"]
    assert again["metrics"] == first["metrics"]
    assert "was made on 1 x CPU process in" in caplog.text
    assert "refresh=true trains again" in caplog.text

    assert cached(glue(lr=1e-4)) == ["dataset"]
    assert "fine-tune: cache miss: it differs from the nearest result in lr (2e-05 -> 0.0001)" in caplog.text
    assert cached(glue(refresh=True)) == ["dataset"]


def test_one_changed_label_is_a_miss(glue, data):
    first, file = glue(), data / "mrpc/train.jsonl"
    before = file.stat()
    file.write_text(file.read_text().replace('"label": 0', '"label": 1', 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert file.stat().st_mtime_ns == before.st_mtime_ns

    second = glue()

    assert cached(second) == []
    positives = [sum(row["label"] for row in rows_of(run["dataset"]["uri"], "train")) for run in (first, second)]
    assert positives[1] == positives[0] + 1


def test_deleted_and_truncated_artifacts_are_rebuilt(glue, caplog):
    first = glue()
    shutil.rmtree(first["dataset"]["uri"])
    os.truncate(Path(first["model"]["uri"], "model.safetensors"), 1000)

    second = glue()

    assert cached(second) == ["evaluation"]
    assert second["dataset"]["id"] == first["dataset"]["id"]
    assert second["model"]["id"] == first["model"]["id"]
    assert caplog.text.count("cache miss: the stored copy is damaged") == 2


def test_a_wrong_checksum_stops_the_run_that_reads_it_and_the_next_rebuilds(glue):
    file = Path(glue()["dataset"]["uri"], "train.parquet")
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(DamagedArtifact, match=r"train\.parquet does not match its checksum"):
        glue(lr=1e-4)
    assert cached(glue(lr=1e-4)) == []


def test_a_rehearsal_says_so_and_never_serves_a_real_run(glue, monkeypatch, caplog):
    monkeypatch.setenv(EMULATE_GPUS, "true")
    assert glue(gpus=1)["training"]["emulated"] is True
    assert "This is a rehearsal" in caplog.text
    assert glue(gpus=1)["model"]["cached"] is True

    monkeypatch.delenv(EMULATE_GPUS)
    real = glue()
    assert real["model"]["cached"] is False
    assert real["training"]["emulated"] is False
    assert "a rehearsal on emulated GPUs, which never serves a real run" in caplog.text


def test_download_and_evaluate_run_alone(glue, data):
    stored = download.dataset(data=str(data))["dataset"]
    trained = glue(data=f"@{stored['id'][:8]}", max_length=16)
    assert trained["dataset"] == stored | {"cached": True}

    scored = evaluate.model(model=f"@{trained['run']}", data=str(data), gpus=0, refresh=True)

    assert scored["evaluation"]["cached"] is False
    assert scored["metrics"] == trained["metrics"]
    assert "model" not in scored
    assert "Trained on these rows" not in scored["warnings"]

    (known,) = data.rglob("train*")
    with pytest.raises(InputError, match="each of the 35 rows of validation is a training row"):
        evaluate.model(model=f"@{trained['run']}", data=str(known), model_labels="0,1", gpus=0)
    published = evaluate.model(model=f"@{trained['run']}", data=str(known), task="mrpc", gpus=0)
    assert published["metrics"]["validation"]["rows"] == 35
    assert published["rows_left_out"] == {}
    assert published["headline"].startswith("Trained on these rows. ")
    assert "was trained on 35 of the 35 rows" in (warning := published["warnings"]["Trained on these rows"])
    assert warning.endswith(f"data=@{stored['id']}.")


def test_training_needs_a_train_split(glue, tmp_path):
    with pytest.raises(InputError, match="there is no train split"):
        glue(data=str(make_data(tmp_path / "partial", train=0)))


def test_without_validation_rows_some_are_held_out_and_the_run_says_so(glue, tmp_path, caplog):
    result = glue(data=str(make_data(tmp_path / "partial", validation=0, test=0)))
    assert result["dataset"]["rows"] == {"train": 31, "validation": 4}
    assert "no validation data, so 4 rows are held out" in caplog.text


def test_what_the_ui_gets(glue, api):
    def records(result):
        named = filters.FlowRunFilter(name={"any_": [result["run"]]})

        def finished_tasks():
            # On SQLite, the server stores a task run a moment before its state.
            ended = [run for run in api.read_task_runs(flow_run_filter=named) if run.state and run.state.is_final()]
            return len(ended) == 6 and {run.name: run for run in ended}

        return wait_for(finished_tasks, "task runs"), api.read_artifacts(flow_run_filter=named)

    result = glue()
    tasks, artifacts = records(result)

    assert {run.state_name for run in tasks.values()} == {"Completed"}
    assert [edge.id for edge in tasks["evaluate"].task_inputs["wait_for"]] == [tasks["fine-tune"].id]
    assert [edge.id for edge in tasks["fine-tune"].task_inputs["run"]] == [tasks["download"].id]
    assert [artifact.data for artifact in artifacts if artifact.type == "progress"] == [100] * 3
    by_key = {artifact.key: artifact.data for artifact in artifacts}
    assert "progress-baselines" in by_key, "TF-IDF is fitted in a task, which says how far it has got"
    assert base64.b64decode(by_key["loss-curve"].removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    assert f'"TF-IDF": "{result["baseline"]["validation"]["accuracy"]:.3f}"' in by_key["metrics"]
    assert result["model"]["id"] in by_key["summary"]
    cached = {name for name, run in records(glue())[0].items() if run.state_name == "Cached"}
    assert cached == {"download", "fine-tune", "evaluate"}


@pytest.mark.parametrize(("parameter", "kind"), [("model", "model"), ("data", "dataset")])
def test_a_stored_id_without_its_at_sign_is_told_so(glue, monkeypatch, parameter, kind):
    stored = glue()[kind]["id"]
    monkeypatch.setattr("prefect_finetune.data.hub.Repo.pin", Mock(side_effect=HubError("Cannot reach the Hub.")))
    with pytest.raises(InputError, match=f"is a stored {kind}, which needs an @. Write {parameter}=@{stored}"):
        glue(**{parameter: stored})
    with pytest.raises(HubError):
        glue(**{parameter: "unknown"})


def test_the_report_says_what_the_run_started_from_and_the_summary_how_to_open_it(api, glue, data, tiny_model):
    result = glue(lr=1e-4)
    page = Path(result["report"]).read_text()
    for title, text in {"Data": data.name, "Base model": tiny_model.name, "Recipe": "lr=0.0001", "Date": "UTC"}.items():
        assert re.search(f"<strong>{title}:</strong> .*{text}", page)
    assert f"    prefect-finetune report {result['run']} -o report.html" in artifacts(api, result)["summary"]
