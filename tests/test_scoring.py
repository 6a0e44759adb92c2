"""Every row counts once, under its own label's name."""

import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from prefect_finetune.errors import InputError
from prefect_finetune.kinds.classify.engine.scoring import baseline, labelled_outcomes, score
from prefect_finetune.kinds.classify.glue import GLUE
from tests.support.bench import rows_of
from tests.support.samples import make_data, make_model

MRPC = ["not_equivalent", "equivalent"]


def predictions(evaluation, split="validation"):
    return rows_of(Path(evaluation.uri, "predictions"), split)


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize(("rows", "ranks"), [(7, 3), (1, 2)])
def test_every_row_counts_once(bench, tmp_path, rows, ranks):
    dataset = bench.dataset(make_data(tmp_path / "data", validation=rows))
    model = make_model(tmp_path / "model", MRPC)
    alone, shared = bench.evaluate(dataset, model), bench.evaluate(dataset, model, ranks=ranks)

    assert shared.details["metrics"]["validation"]["rows"] == rows
    assert shared.details["metrics"]["validation"] == pytest.approx(alone.details["metrics"]["validation"], abs=1e-6)
    assert [row["idx"] for row in predictions(shared)] == list(range(rows))
    assert predictions(shared) == [pytest.approx(row, abs=1e-6) for row in predictions(alone)]


def test_an_unlabelled_split_gets_predictions_and_no_score(bench, tmp_path, data):
    evaluation = bench.evaluate(bench.dataset(data), make_model(tmp_path / "model", MRPC))
    assert list(evaluation.details["metrics"]) == ["validation"]
    assert [(row["label"], row["prediction"] in MRPC) for row in predictions(evaluation, "test")] == [(None, True)] * 3


def test_outputs_are_matched_by_name(bench, tmp_path, data):
    dataset = bench.dataset(data)
    straight = bench.evaluate(dataset, make_model(tmp_path / "straight", MRPC))
    swapped = bench.evaluate(dataset, make_model(tmp_path / "swapped", ["EQUIVALENT", "Not-Equivalent"]))
    # The weights are the same, so what one calls equivalent the other calls not.
    for one, other in zip(predictions(straight), predictions(swapped), strict=True):
        assert one["p(equivalent)"] == pytest.approx(other["p(not_equivalent)"])
        assert one["prediction"] != other["prediction"]


def test_unnamed_outputs_are_not_guessed(bench, tmp_path, data):
    dataset, model = bench.dataset(data), make_model(tmp_path / "model", ["LABEL_0", "LABEL_1"])
    with pytest.raises(InputError, match="Set model_labels"):
        bench.evaluate(dataset, model)
    named = bench.evaluate(dataset, make_model(tmp_path / "named", MRPC[::-1]))
    assert predictions(bench.evaluate(dataset, model, model_labels=MRPC[::-1])) == predictions(named)


@pytest.mark.parametrize(
    ("labels", "scoring", "message"),
    [
        (None, {}, "no classification head"),
        (["a", "b", "c"], {}, "has 3 outputs"),
        (MRPC, {"max_length": 129}, "reads at most 128 tokens"),
        (MRPC, {"max_length": 4}, "no room for text"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(bench, tmp_path, data, labels, scoring, message):
    with pytest.raises(InputError, match=message):
        bench.evaluate(bench.dataset(data), make_model(tmp_path / "model", labels), **scoring)


def test_missing_weights_are_not_filled_in_at_random(bench, tmp_path, data):
    model = make_model(tmp_path / "model", MRPC)
    edit_config(model, num_hidden_layers=3)
    with pytest.raises(InputError, match="lacks 16 of its weights"):
        bench.evaluate(bench.dataset(data), model)


def test_a_models_own_code_is_not_run_by_default(bench, tmp_path, data):
    model, witness = make_model(tmp_path / "model", MRPC), tmp_path / "it ran"
    (model / "own.py").write_text(f"open({str(witness)!r}, 'w').close()\n")
    edit_config(model, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(InputError, match="trust_remote_code=true"):
        bench.evaluate(bench.dataset(data), model)
    assert not witness.exists()


class Copier:
    def __init__(self, *paths):
        self.paths = tuple(map(str, paths))

    def __reduce__(self):
        return shutil.copyfile, self.paths


def test_pickled_weights_cannot_run_code(bench, tmp_path, data):
    model, witness = make_model(tmp_path / "model", MRPC), tmp_path / "it ran"
    (model / "model.safetensors").unlink()
    (model / "pytorch_model.bin").write_bytes(pickle.dumps(Copier(model / "config.json", witness), protocol=2))
    with pytest.raises(InputError, match="cannot be loaded"):
        bench.evaluate(bench.dataset(data), model)
    assert not witness.exists()


def baseline_of(task, train, labels):
    return baseline(GLUE[task], labelled_outcomes(GLUE[task], torch.zeros(len(labels), 2), labels), train)


def one_hot(classes):
    return torch.nn.functional.one_hot(torch.tensor(classes), 2).float()


def test_classification_figures_worked_out_on_paper():
    # 3 true positives, 1 false negative, 2 false positives, 2 true negatives, and a row with no label.
    labels, logits = np.array([1, 1, 1, 1, 0, 0, 0, 0, math.nan]), one_hot([1, 1, 1, 0, 1, 1, 0, 0, 1])
    loss = (5 * math.log(1 + 1 / math.e) + 3 * math.log(1 + math.e)) / 8
    assert score(GLUE["mrpc"], logits, labels) == pytest.approx(
        {"rows": 8, "loss": loss, "accuracy": 5 / 8, "f1": 6 / 9}
    )
    matthews = score(GLUE["cola"], logits, labels)["matthews_correlation"]
    assert matthews == pytest.approx((3 * 2 - 2 * 1) / math.sqrt(5 * 4 * 4 * 3))


def test_regression_figures_worked_out_on_paper():
    labels = np.array([1.0, 2.0, 3.0])
    assert score(GLUE["stsb"], torch.tensor([[1.0], [2.0], [6.0]]), labels) == pytest.approx(
        {"rows": 3, "loss": 3.0, "pearson": 5 / math.sqrt(2 * 14), "spearmanr": 1.0}
    )
    assert baseline_of("stsb", labels, labels) == {"pearson": None, "spearmanr": None}


def test_the_baseline_on_real_mrpc(bench, real_glue):
    dataset = bench.dataset(real_glue)
    train, validation = (
        np.array([r["label"] for r in rows_of(dataset.uri, s)], float) for s in ("train", "validation")
    )
    assert len(train) == 3668
    assert train.sum() == 2474
    assert len(validation) == 408
    assert baseline_of("mrpc", train, validation) == pytest.approx({"accuracy": 0.684, "f1": 0.812}, abs=5e-4)
