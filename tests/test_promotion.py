"""`promote` in the flows, its events, and the Python API."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from prefect import flow
from transformers import AutoTokenizer

from prefect_finetune import api as steps
from prefect_finetune.errors import InputError
from prefect_finetune.flows import evaluate, finetune
from prefect_finetune.store import open_store
from prefect_finetune.store.tags import read_tag, set_tag
from tests.support.bench import rows_of
from tests.support.language import make_language_model, make_pairs
from tests.support.processes import wait_for
from tests.support.samples import FILLERS, make_data, make_model, write_rows
from tests.support.servers import events

LEARNS = {"max_steps": 40, "lr": 3e-3}


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "the data", validation=40)


def test_promotion_rejection_and_failure_are_events(glue, api, store):
    won, lost = glue(promote="prod", **LEARNS), glue(promote="prod", max_steps=1)
    with pytest.raises(InputError, match='promote_metric: "acuracy" is not a metric of this data'):
        glue(promote="prod", promote_metric="acuracy")

    assert won["promotion"]["outcome"] == "promoted"
    assert won["promotion"]["holder"] is None
    assert lost["promotion"]["outcome"] == "rejected"
    assert lost["promotion"]["holder"] == won["model"]["id"]
    assert lost["promotion"]["rival_score"] == won["metrics"]["validation"]["accuracy"]
    assert read_tag(open_store(str(store)), "prod").artifact == f"models/{won['model']['id']}"

    def own():
        found = [each for each in events(api, "prefect-finetune.") if each["payload"].get("tag") == "prod"]
        return len(found) == 4 and found

    moved, *found = wait_for(own, "four events")
    assert moved["event"] == "prefect-finetune.tag.moved"
    names = [each["event"].removeprefix("prefect-finetune.") for each in found]
    assert names == ["model.promoted", "model.rejected", "run.failed"]
    assert found[0]["resource"]["prefect.resource.id"] == "prefect-finetune.tag.prod"
    assert found[1]["payload"]["difference"] == lost["promotion"]["difference"] < 0
    assert "acuracy" in found[2]["payload"]["message"]


def test_a_holder_that_arrives_during_training_is_the_one_to_beat(glue, store, data, tmp_path, monkeypatch):
    late = glue(data=str(make_data(tmp_path / "other", train=50)), max_steps=1)["model"]["id"]
    train_and_score = finetune.train_and_score

    def and_then_the_tag_moves(*arguments):
        results = train_and_score(*arguments)
        set_tag(open_store(str(store)), "prod", f"models/{late}")
        return results

    monkeypatch.setattr(finetune, "train_and_score", and_then_the_tag_moves)
    result = glue(promote="prod", **LEARNS)
    assert result["promotion"]["holder"] == late
    assert result["promotion"]["promoted"] is True
    assert len(result["attempts"]) == 2
    monkeypatch.setattr(finetune, "train_and_score", train_and_score)
    scored = evaluate.model(model=f"@{late}", data=str(data), gpus=0, promote="prod")
    assert scored["evaluation"]["cached"] is True
    assert scored["promotion"]["outcome"] == "rejected"


def test_a_promotion_that_cannot_be_decided_fails_before_training(glue, store, tmp_path):
    other = glue(task="rte", data=str(make_data(tmp_path / "rte", "rte")), tag="prod")
    set_tag(open_store(str(store)), "rows", f"datasets/{other['dataset']['id']}")
    for values, message in [
        ({"promote": "prod"}, "current model cannot be scored on these rows"),
        ({"promote": "rows"}, "which is not a classifier"),
        ({"promote": "prod", "tag": "prod"}, "without the test"),
        ({"promote_margin": 0.1}, "it applies to a promotion"),
    ]:
        with pytest.raises(InputError, match=message):
            glue(**values)
    assert len(list((store / "models").iterdir())) == 1


def test_a_language_model_must_beat_its_base_and_then_the_holder(glue, tiny_lm, tmp_path):
    write_rows(file := tmp_path / "rows.jsonl", make_pairs(120))
    values = {"data": str(file), "validation_fraction": 0.3, "model": str(tiny_lm), "gpus": 0, "promote": "chat"}
    first, second = (finetune.instruct(**values, max_steps=n, lr=1e-2, max_new_tokens=4) for n in (10, 60))
    assert "better than its base model" in first["promotion"]["reason"]
    assert first["promotion"]["rival_score"] == pytest.approx(first["baseline"]["validation"]["loss"])
    assert second["promotion"]["promoted"] is True
    assert len(second["attempts"]) == 1
    low, high = second["intervals"]["validation"]["loss"]
    assert low < second["metrics"]["validation"]["loss"] == pytest.approx(second["promotion"]["candidate_score"])
    assert high > second["metrics"]["validation"]["loss"]


def test_language_models_with_different_tokenizers_are_compared_per_byte(glue, tiny_lm, tmp_path):
    other, tokenizer = make_language_model(tmp_path / "other", vocab_size=400), AutoTokenizer.from_pretrained(tiny_lm)
    tokenizer.add_tokens(FILLERS)
    tokenizer.save_pretrained(other)
    write_rows(file := tmp_path / "rows.jsonl", make_pairs(120))
    values = {"data": str(file), "validation_fraction": 0.3, "gpus": 0, "lr": 1e-2, "answer_rows": 0, "max_steps": 20}

    runs = [finetune.instruct(**values, model=str(tiny_lm), tag="chat")]
    runs += [finetune.instruct(**values, model=str(other), promote="chat")]

    size = sum(len(row["label"].encode()) for row in rows_of(runs[0]["dataset"]["uri"], "validation"))
    figures, verdict = [run["metrics"]["validation"] for run in runs], runs[1]["promotion"]
    expected = [each["loss"] * each["tokens"] / size for each in figures]
    assert verdict["per_byte"] is True
    assert "loss per byte" in verdict["reason"]
    assert [verdict["rival_score"], verdict["candidate_score"]] == pytest.approx(expected, rel=1e-5)


def test_plain_text_is_trained_and_scored(glue, tiny_lm, tmp_path):
    write_rows(file := tmp_path / "rows.jsonl", [{"text": row["prompt"]} for row in make_pairs(120)])
    result = finetune.instruct(data=str(file), model=str(tiny_lm), gpus=0, lr=1e-2, max_steps=20, promote="chat")
    assert result["promotion"]["promoted"] is True
    assert "rouge_l" not in result["metrics"]["validation"]


def test_a_file_that_is_sorted_again_never_gives_the_gate_a_learned_row(glue, tiny_model, tmp_path):
    rows = [{"id": f"t{n}", "text": row["prompt"], "label": n % 2} for n, row in enumerate(make_pairs(200))]
    weeks = {"first": rows[:180], "sorted": sorted(rows, key=lambda row: row["text"][::-1])}
    for split_by, outcome in {"order": "undecided", "content": "rejected"}.items():
        values = {"model": str(tiny_model), "gpus": 0, "max_steps": 2, "split_by": split_by}
        for (name, week), rule in zip(weeks.items(), ("tag", "promote"), strict=True):
            write_rows(file := tmp_path / f"{name}.jsonl", week)
            result = finetune.text(data=str(file), **values, **{rule: split_by})
        assert result["promotion"]["outcome"] == outcome
        assert (result["promotion"]["rows_left_out"] > 0) == (split_by == "order")

    scored, ids = rows_of(result["evaluation"]["scored_rows"], "validation"), {row["text"]: row["id"] for row in rows}
    assert [row["id"] for row in scored if row["prediction"]] == [ids[row["text"]] for row in scored] != []


def test_a_changed_base_model_is_named(glue, tmp_path):
    folder = make_model(tmp_path / "base")
    assert glue(model=str(folder))["changes"] == {}
    glue(lr=1e-4)  # another recipe in between is no change to this one
    make_model(folder, seed=1)
    assert glue(model=str(folder))["changes"].keys() == {"model"}


def test_overlapping_runs_of_one_recipe_train_once(glue):
    glue(max_steps=1)
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(copy_context().run, glue, promote="prod", **LEARNS) for _ in range(3)]
    results = [run.result() for run in runs]
    assert sorted(result["model"]["cached"] for result in results) == [False, True, True]
    assert sorted(result["promotion"]["outcome"] for result in results) == ["promoted", "unchanged", "unchanged"]


def test_the_steps_in_a_users_own_flow_share_the_deployments_cache(glue, data, tiny_model):
    @flow
    def weekly():
        rows, cpu = steps.download(str(data)), steps.Compute(gpus=0)
        model = steps.fine_tune(rows, str(tiny_model), steps.Recipe(**LEARNS), cpu)
        return model, steps.evaluate(model, rows, cpu), steps.promote(model, rows, "mine", cpu)

    model, evaluation, verdict = weekly()
    result = glue(**LEARNS)
    assert model.cached is False
    assert evaluation.cached is True
    assert verdict.promoted is True
    assert result["model"] == model.brief() | {"cached": True}
    assert result["metrics"] == evaluation.metrics
    with pytest.raises(InputError, match="inside a function that has @flow"):
        steps.download(str(data))
