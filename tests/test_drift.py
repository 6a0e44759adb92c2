"""Drift in a batch, and the rows that are picked for a person to review."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from prefect_finetune import api as steps
from prefect_finetune.errors import InputError
from prefect_finetune.flows import finetune, predict, review
from prefect_finetune.kinds.base import Guesses
from prefect_finetune.lineage.batches import Batch
from prefect_finetune.lineage.drift import compare_batches
from prefect_finetune.lineage.review import pick_rows
from prefect_finetune.scores.shifts import shift_in_classes, shift_in_values
from tests.support.intents import CLASSES, RECIPE, intents, sheet
from tests.support.processes import wait_for
from tests.support.servers import events

NOVEL = [{"text": f"refund my order number {number} quickly please"} for number in range(60)]


@pytest.mark.parametrize(("scored", "new"), [(28, 500), (200, 30), (400, 1000)])
def test_like_batches_are_seldom_flagged(scored, new):
    chance = np.random.default_rng(0)
    names = list("abcdefghijklmnopqrstu")
    shares = chance.dirichlet(np.ones(len(names)))

    def is_flagged():
        classes = shift_in_classes(*(chance.choice(names, rows, p=shares).tolist() for rows in (scored, new)))
        values = [shift_in_values(chance.beta(5, 1, scored), chance.beta(5, 1, new), sign) for sign in (True, False)]
        return any(each.detected for each in [classes, *values])

    assert np.mean([is_flagged() for _ in range(150)]) <= 0.05


def test_real_intents_are_quiet_until_a_new_one_comes(real_data):
    lines = (real_data / "intents/snips_train_2100.jsonl").read_text().splitlines()
    rows = pd.DataFrame(map(json.loads, lines))
    known = rows[rows.intent != "RateBook"].sample(frac=1, random_state=0)

    def batch(some):
        return Batch([(text,) for text in some.text])

    trained = batch(known[:500])
    scored = batch(known[500:700])
    assert not any(compare_batches(trained, scored, batch(known[start:][:200])).detected for start in (700, 1000, 1300))
    mixed = pd.concat([known[700:900], rows[rows.intent == "RateBook"][:70]])
    assert compare_batches(trained, scored, batch(mixed)).distance.detected


@pytest.fixture
def router(here, tiny_model, tmp_path):
    rows = [{"utterance": row["text"], "intent": row["label"]} for row in intents(600)]
    return finetune.text(data=sheet(tmp_path / "rows.csv", rows), model=str(tiny_model), tag="drifting", **RECIPE)


def test_predict_is_quiet_on_like_rows_and_announces_others(router, api, tmp_path):
    def drift(rows):
        return predict.batch(model="@drifting", data=sheet(tmp_path / "new.csv", rows), gpus=0)

    like = drift([{"text": row["text"], "prediction": "old", "confidence": 2} for row in intents(200, 1)])
    assert like["drift"]["detected"] is False
    assert like["drift"]["class_mix"]["new"].keys() == set(CLASSES.values())

    one_class = drift(intents(200, 2, {"red": "stop"}))["drift"]
    assert one_class["class_mix"]["detected"]
    assert not one_class["distance"]["detected"]
    novel = drift([*({"text": row["text"]} for row in intents(60, 3)), *NOVEL])
    assert novel["drift"]["distance"]["detected"]
    assert novel["headline"].startswith("Drift")
    assert 'id="drift-plot"' in Path(novel["report"]).read_text()
    wait_for(lambda: len(events(api, "prefect-finetune.drift.detected", "drifting")) >= 2, "two events")
    found = events(api, "prefect-finetune.drift.detected", "drifting")
    assert [each["payload"]["model"] for each in found] == [router["model"]["id"]] * 2


def test_picked_rows_are_unsure_novel_varied_and_partly_random():
    labelled = [row["text"] for row in intents(100)]
    usual = [row["text"] for row in intents(300, 1)]
    texts = [*usual, *(row["text"] for row in NOVEL), "zebra crossing", labelled[0].upper(), usual[0], ""]
    confidences = np.full(len(texts), 0.99)
    confidences[:5] = confidences[-3:] = 0.3
    batch = Batch([(text,) for text in texts], Guesses(["go"] * len(texts), confidences))

    picked = pick_rows(batch, Batch([(text,) for text in labelled]), 20)

    assert list(picked.values()).count("random") == 4
    assert len(picked) == 20
    assert picked.keys() >= {*range(5), 360}
    assert 1 <= sum(300 <= place < 360 for place in picked) <= 3, "the refunds are novel, but all alike"
    assert max(picked) == 360, "no labelled, repeated or empty row"


@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_a_filled_in_sheet_is_training_data_as_it_stands(router, tmp_path, suffix):
    fresh = [*intents(80, 4), {"text": "=1+1 is zebra", "label": "go"}]
    output = tmp_path / f"review.{suffix}"
    values = {"model": "drifting", "data": sheet(tmp_path / "new.csv", fresh), "output": str(output), "gpus": 0}
    assert review.rows(**values, rows=40)["review"]["rows"] == 40

    read = pd.read_excel if suffix == "xlsx" else pd.read_csv
    rows = read(output)
    assert list(rows) == ["utterance", "intent", "suggestion", "confidence", "picked_as", "input_row"]
    assert rows.intent.isna().all()
    assert set(rows.suggestion) == set(CLASSES.values())
    labels = [fresh[number - 1]["label"] for number in rows.input_row]
    if suffix == "xlsx":
        book = openpyxl.load_workbook(output)
        assert [cell.data_type for cell in book.active["A"] if "zebra" in cell.value] == ["s"]
        for cell, label in zip(book.active["B"][1:36], labels, strict=False):
            cell.value = label
        book.save(output)
    else:
        assert "'=1+1 is zebra" in set(rows.utterance)
        rows.assign(intent=[*labels[:35], *[""] * 5]).to_csv(output, index=False)

    read_back = steps.inspect(str(output))
    assert read_back["text_columns"] == ["utterance"]
    assert read_back["label_column"] == "intent"
    assert read_back["rows"] == 35
    with pytest.raises(InputError, match="is not as an earlier run left it"):
        review.rows(**values)
