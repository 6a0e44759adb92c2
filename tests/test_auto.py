"""`finetune/auto`, and what a run says about a poor model."""

import json
import random
import shlex

import numpy as np
import pandas as pd
import pytest

from prefect_finetune.cli.output import parse_parameters
from prefect_finetune.coordinator.form_flow import plan
from prefect_finetune.data.profile import Profile, is_english
from prefect_finetune.flows import auto, evaluate, finetune
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.sizing import Allowance, BaseModel, Card
from prefect_finetune.spec.compute import Budget
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetInfo
from tests.support.language import FACT_ROWS
from tests.support.samples import CUES, FILLERS, save, write_rows
from tests.support.servers import artifacts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My card was charged twice, and nobody answers", True),
        ("how do i reset password", True),
        ("Meine Karte wurde zweimal belastet, und niemand antwortet", False),
        ("No me llega el pedido a casa", False),
        ("De bestelling is niet in orde", False),
        ("我的卡被扣了两次 the end", False),
    ],
)
def test_the_language(text, expected):
    assert is_english([text]) is expected


def advised(counts, tokens=20, english=True, gpu=False, task="text", given=None, **budget):
    rows, labels = sum(counts), [*map(str, range(len(counts)))]
    splits = {"train": {"rows": rows, "labelled": rows}, "validation": {"rows": rows // 9, "labelled": rows // 9}}
    info = DatasetInfo(task=task, text_columns=["text"], labels=labels, metrics=["accuracy", "macro_f1"], splits=splits)
    profile = Profile(info, Audit(classes={"train": counts}), np.full(9, tokens), english)
    values = {
        each.name: each.value
        for each in kind_of(task).advise(
            profile, Allowance.of(Budget(**budget), Card() if gpu is True else gpu or None), given
        )
    }
    kind_of(task).form.parse({"data": "rows.csv"} | values)
    return values


def test_the_rules():
    few, long = advised([9] * 77), advised([500, 500], tokens=1500)
    assert few["head"] == "probe"
    from_a_random_head = advised([60] * 77, max_duration="1d")
    assert "head" not in from_a_random_head
    assert from_a_random_head["max_steps"] * from_a_random_head["lr"] > 0.08
    assert not {"keep", "class_weights"} & few.keys()
    assert "MiniLM" in long["model"]
    assert long["max_length"] < 512
    assert advised([500, 500], tokens=1500, gpu=True, max_duration="2h")["max_length"] > 1500
    assert "multilingual" in advised([300, 300], english=False)["model"]
    rare = advised([3000, 40])
    assert rare["class_weights"] == "sqrt"
    assert rare["keep"] == "best"
    assert advised([9000, 9000], max_duration="5m")["max_steps"] < advised([9000, 9000])["max_steps"]
    assert advised([90_000] * 2, gpu=True, max_cost=0.1)["max_steps"] < advised([90_000] * 2, gpu=True)["max_steps"]
    large = advised([500, 500], gpu=True, given=BaseModel("mine", 7e9, 6.5e9, 4096))
    assert large["lora_rank"] == 16
    assert large["lr"] == 2e-4
    assert "model" not in large
    assert advised([900], task="preference", english=False)["lr"] < advised([900], task="instruct")["lr"]


@pytest.mark.parametrize(
    ("card", "model"),
    [
        (Card("H100", 81559, 1.5e14), "Qwen/Qwen2.5-7B-Instruct"),
        (Card("A10G", 22888, 1.05e13), "Qwen/Qwen3-4B-Instruct-2507"),
        (Card("RTX 3070", 8192, 1.8e13), "Qwen/Qwen2.5-1.5B-Instruct"),
    ],
)
def test_on_a_gpu_the_card_chooses_the_model_however_many_rows_there_are(card, model):
    sizes = (200, 20_000, 2_000_000)
    assert {advised([rows], tokens=400, gpu=card, task="instruct")["model"] for rows in sizes} == {model}
    assert len({advised([rows, rows], tokens=400, gpu=card)["model"] for rows in sizes}) == 1


def test_auto_explains_itself_and_its_command_does_the_same(glue, api, tiny_model, tmp_path, monkeypatch):
    values = {"data": save(tmp_path / "my rows.csv", lambda words: words[0], 100), "model": str(tiny_model), "gpus": 0}
    result = auto.auto(**values)

    assert result["training"]["steps"] == {each["name"]: each["value"] for each in result["choices"]}["max_steps"]
    assert "enough for data of this size" in artifacts(api, result)["choices"]
    program, _, deployment, *words = shlex.split(result["command"])
    explicit = finetune.text(**parse_parameters(words[1::2]))
    assert program == "prefect-finetune"
    assert deployment == "text"
    assert explicit["model"] == result["model"] | {"cached": True}
    assert auto.auto(**values, processes=2)["model"]["cached"]

    monkeypatch.setenv("PREFECT_INTEGRATIONS_FINETUNE_EMULATE_GPUS", "true")
    on_gpus = [auto.auto(**values | {"gpus": count})["choices"] for count in (1, 4)]
    assert on_gpus[0] == on_gpus[1]


def test_auto_finds_the_kind(glue, tiny_lm, tmp_path):
    write_rows(tmp_path / "rows.jsonl", FACT_ROWS)
    result = auto.auto(data=str(tmp_path / "rows.jsonl"), model=str(tiny_lm), gpus=0, max_eval_rows=1)
    assert result["choices"][0]["value"] == "finetune/instruct"
    assert result["dataset"]["task"] == "instruct"
    assert result["metrics"]["validation"]["loss"] < result["baseline"]["validation"]["loss"]


def test_a_poor_model_is_foreseen_and_says_so_first(glue, api, tiny_model, tmp_path):
    values = {"data": save(tmp_path / "rows.csv", lambda words: words[0]), "model": str(tiny_model), "gpus": 0}

    def warned(**recipe):
        return {each["check"] for each in plan(finetune.text, values | recipe)["checks"] if each["status"] == "warning"}

    assert warned(lora_rank=4, lr=2e-5, epochs=3) - warned(lora_rank=4) == {"too few steps", "rate for LoRA"}
    poor = finetune.text(**values, max_steps=2, tag="poor")
    own, tfidf, constant = (
        poor[name]["validation"]["accuracy"] for name in ("metrics", "baseline", "constant_baseline")
    )
    gap = poor["tfidf"]["validation"]["accuracy"]
    assert tfidf == 1
    assert constant < 0.5
    assert gap["difference"] == pytest.approx(own - 1)
    assert gap["interval"][1] < 0
    assert poor["headline"].startswith("Loses to TF-IDF. Loses to the probe. accuracy")
    assert "This model loses to TF-IDF" in artifacts(api, poor)["summary"]

    others = save(tmp_path / "others.csv", lambda words: words[0], 230)
    assert evaluate.model(data=others, model="@poor", gpus=0)["baseline"]["validation"]["accuracy"] == 1


def test_wrong_labels_are_listed_with_their_lines(glue, api, tiny_model, tmp_path):
    chance = random.Random(0)
    rows = pd.DataFrame({"label": chance.choices(CUES, k=300)})
    rows["text"] = [" ".join([cue, *chance.choices(FILLERS, k=6)]) for cue in rows.label]
    wrong = list(range(3, 300, 30))
    rows.loc[wrong, "label"] = [CUES[CUES.index(cue) - 1] for cue in rows.label[wrong]]
    (file := tmp_path / "rows.csv").write_text("Tickets of March\n\n" + rows.to_csv(index=False))

    options = {"lr": 3e-3, "epochs": 6, "validation_fraction": 0.4, "gpus": 0}
    result = finetune.text(data=str(file), model=str(tiny_model), **options)

    suspects, lines = result["suspect_rows"], file.read_text().splitlines()
    assert sorted(each["line"] for each in suspects) == [row + 4 for row in wrong]
    assert all(lines[each["line"] - 1] == f"{each['label']},{each['text']}" for each in suspects)
    assert {each["disputed_by"] for each in suspects} == {"the model", "the probe"}
    assert f"rows.csv, line {wrong[0] + 4}" in artifacts(api, result)["suspect-labels"]

    scored = pd.read_parquet(f"{result['evaluation']['uri']}/predictions/validation.parquet")
    for point in result["coverage"]["validation"]:
        answered = scored[scored.confidence >= point["min_confidence"]]
        expected = len(answered) / len(scored), (answered.label == answered.prediction).mean()
        assert (point["share"], point["accuracy"]) == pytest.approx(expected), json.dumps(point)
    assert result["coverage"]["validation"][0]["share"] == 1 > 0.5 > result["coverage"]["validation"][-1]["share"]
