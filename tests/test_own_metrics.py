"""A user's own metrics, from their source to the gate and a sweep."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from prefect_finetune.blocks import LlmEndpoint, documents
from prefect_finetune.errors import InputError
from prefect_finetune.flows import finetune, sweep
from prefect_finetune.kinds.classify.metrics import outcomes_of
from prefect_finetune.scores.json_fields import json_fields
from prefect_finetune.scores.outcomes import Outputs
from prefect_finetune.scores.own import Metric, last_number, load_metric, valid_json
from prefect_finetune.scores.resampling import difference, interval
from prefect_finetune.spec.references import DatasetSchema
from tests.support.bench import rows_of
from tests.support.http import Handler, serving
from tests.support.language import FACT_ROWS
from tests.support.samples import save, write_rows

MINE = """
def red_error(inputs, references, outputs):
    return [{cost} * (a != b) + text.startswith("red") for text, a, b in zip(inputs, references, outputs)]

def agreement(inputs, references, outputs):
    return sum(a == b for a, b in zip(references, outputs)) / len(inputs)

def short(inputs, references, outputs):
    return [1]
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_INTEGRATIONS_FINETUNE_BASE_FOLDER", str(tmp_path))
    (file := tmp_path / "mine.py").write_text(MINE.format(cost=2))
    return file


@pytest.fixture
def rows(glue, tiny_model, tmp_path):
    data = save(tmp_path / "rows.csv", lambda words: words[0])
    return {"data": data, "model": str(tiny_model), "gpus": 0, "max_steps": 30, "validation_fraction": 0.3}


@pytest.mark.parametrize(
    ("reference", "output", "same"),
    [
        ("48/2 = <<48/2=24>>24\n#### 1200", "So she pays $1,200.00.", True),
        ("#### 5", "It takes 3-5", True),
        ("#### -5", "The loss is -$5", True),
        ("#### 5", "-5", False),
        ("#### 0.5", "about .5", True),
        ("#### 72", "72, or maybe 7", False),
        ("none", "none", False),
    ],
)
def test_the_last_number(reference, output, same):
    assert last_number(reference, output) is same


def test_valid_json_and_chrf(tmp_path):
    assert [valid_json("", each) for each in ('{"a": [1]}', "{'a': 1}", "NaN", "")] == [
        True,
        False,
        False,
        False,
    ]
    outputs = Outputs(
        [0, 1, 2], [""] * 3, ["The cat sat on the mat.", "今天天气很好", "Hi"], ["A cat is on the mat", "今天很好", ""]
    )
    assert load_metric("chrF", tmp_path, None).outcomes(outputs).score("chrf") == pytest.approx(
        38.940558
    )  # as sacreBLEU has it


def test_one_number_for_all_rows_gets_the_interval_and_the_test_of_its_rows(mine):
    chance = np.random.default_rng(0)
    outputs = [
        Outputs([*range(200)], [f"{n}" for n in range(200)], [1] * 200, chance.binomial(1, p, 200).tolist())
        for p in (0.8, 0.6)
    ]
    whole, by_row = (load_metric(name, mine.parent, None) for name in ("mine:agreement", "exact_match"))
    found, expected = (difference("m", *map(metric.outcomes, outputs)) for metric in (whole, by_row))
    assert found.candidate == expected.candidate
    assert found.rival == expected.rival
    assert found.exceeds(0)
    assert found.interval == pytest.approx(expected.interval, abs=0.015)
    assert interval("m", whole.outcomes(outputs[0])) == pytest.approx(
        interval("m", by_row.outcomes(outputs[0])), abs=0.015
    )


KAPPA = """
import datasets
import evaluate
from sklearn.metrics import cohen_kappa_score

class Kappa(evaluate.Metric):
    def _info(self):
        features = datasets.Features(dict.fromkeys(["predictions", "references"], datasets.Value("string")))
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"kappa": cohen_kappa_score(references, predictions), "other": 0}
"""


def test_a_local_evaluate_module(tmp_path):
    (tmp_path / "kappa").mkdir()
    (tmp_path / "kappa/kappa.py").write_text(KAPPA)
    outputs = Outputs([*range(5)], [""] * 5, [*"aabbb"], [*"abbba"])
    assert load_metric("kappa", tmp_path, None).outcomes(outputs).score("kappa") == cohen_kappa_score(
        outputs.truth, outputs.guess
    )


def test_an_evaluate_module_by_its_name_gets_classes_as_it_wants_them(tmp_path, monkeypatch):
    class Spaces(Handler):
        def answer(self):
            is_there = self.path == "/evaluate-metric/kappa/main/kappa.py"
            self.reply(KAPPA.replace("string", "int32").encode(), 200 if is_there else 404)

    schema = DatasetSchema(task="text", text_columns=["text"], labels=["a", "b"], metrics=[], rare_label="a")
    outcomes = outcomes_of(schema, [*range(5)], [""] * 5, [*zip("aabbb")], [*zip("abbba")])
    with serving(Spaces) as url:
        monkeypatch.setattr("evaluate.config.HUB_EVALUATE_URL", url + "/{path}/{revision}/{name}")
        metrics = [load_metric(name, tmp_path, None) for name in ("kappa", "kappa.other")]
        with pytest.raises(InputError, match="is not built in, nor MODULE:FUNCTION, nor an evaluate module"):
            load_metric("no_such_module", tmp_path, None)
    assert [each.outcomes(outcomes).score(each.name) for each in metrics] == [
        cohen_kappa_score([*"aabbb"], [*"abbba"]),
        0,
    ]


def test_an_undefined_score_is_not_taken_for_nought():
    def missed(inputs, references, outputs):
        wrong = [output != reference for reference, output in zip(references, outputs, strict=True) if reference == "a"]
        return np.mean(wrong) if wrong else None

    metric = Metric("missed_error", missed, "")
    outcomes = metric.outcomes(Outputs([*range(9)], [""] * 9, [*"aabbbbbbb"], [*"bbbbbbbbb"]))
    assert outcomes.score(metric.name) == 1
    assert interval(metric.name, outcomes) is None  # and not from 0 to 1
    assert outcomes.only(range(2, 9)).score(metric.name) is None


def test_a_metric_decides_the_gate_and_an_edit_rescores_without_training(rows, mine):
    values = rows | {"metrics": "mine:red_error,exact_match", "promote": "live", "promote_metric": "red_error"}
    first = finetune.text(**values, lr=1e-2)
    scored = rows_of(f"{first['evaluation']['uri']}/predictions", "validation")
    wrong, red = (
        np.mean(each)
        for each in zip(*((r["label"] != r["prediction"], r["label"] == "red") for r in scored), strict=True)
    )
    figures, (low, high) = first["metrics"]["validation"], first["intervals"]["validation"]["red_error"]
    assert (figures["red_error"], figures["exact_match"]) == pytest.approx((2 * wrong + red, figures["accuracy"]))
    assert low < figures["red_error"] < high
    assert first["baseline"]["validation"]["exact_match"] == first["baseline"]["validation"]["accuracy"]
    assert first["promotion"]["outcome"] == "promoted"
    assert first["promotion"]["candidate_score"] == figures["red_error"]

    worse = finetune.text(**values, lr=1e-6)
    assert worse["promotion"]["difference"] > 0
    assert "it is worse" in worse["promotion"]["reason"]
    mine.write_text(MINE.format(cost=3))
    edited = finetune.text(**values, lr=1e-6)
    before, after = (each["metrics"]["validation"] for each in (worse, edited))
    assert after["red_error"] == pytest.approx(before["red_error"] + 1 - before["accuracy"])
    assert edited["model"]["cached"] is True
    assert edited["attempts"] == []

    swept = {name: value for name, value in values.items() if "promote" not in name}
    board = sweep.grid(deployment="text", grid="lr=1e-6,1e-2", metric="red_error", **swept)["leaderboard"]
    assert [(each["values"]["lr"], each["metric"]) for each in board] == [(1e-2, "red_error"), (1e-6, "red_error")]


def test_a_bad_metric_fails_before_any_engine_starts(rows, mine, monkeypatch):
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", None)
    mine.with_name("broken.py").write_text("import no_such_package")
    for values, message in [
        ({"metrics": "exact_mach"}, 'Did you mean "exact_match"'),
        ({"metrics": "broken:f"}, "ModuleNotFoundError: No module named 'no_such_package'"),
        ({"metrics": "mine:agrement"}, 'Did you mean "agreement"'),
        ({"metrics": "mine:short"}, "one number, or one for each row"),
        ({"metrics": "math:sqrt"}, "metrics: .*sqrt failed"),
        ({"metrics": "chrf", "promote": "a", "promote_metric": "bleu"}, "not a metric"),
        ({"metrics": "judge", "judge_url": "http://127.0.0.1:9", "judge_model": "m"}, "judge_url: it gave no reply"),
        ({"keep": "best", "keep_metric": "chrf"}, "not scored during training"),
        ({"class_weights": "rde=2"}, 'no class "rde". Did you mean "red"'),
    ]:
        with pytest.raises(InputError, match=message):
            finetune.text(**rows | values)


def test_a_judge_is_asked_once_for_each_answer(glue, tiny_lm, tmp_path, monkeypatch):
    asked = []

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append(
                (self.path, self.headers["Authorization"], row := json.loads(request["messages"][1]["content"]))
            )
            self.send_response(200)
            self.end_headers()
            reply = "**Yes.**" if row["input"] == FACT_ROWS[0]["prompt"] else "<think>yes?</think> No"
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    write_rows(tmp_path / "rows/train.jsonl", FACT_ROWS[4:])
    write_rows(tmp_path / "rows/validation.jsonl", FACT_ROWS[:4])
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        values = {"data": str(tmp_path / "rows"), "model": str(tiny_lm), "gpus": 0, "max_new_tokens": 4}
        values |= {"metrics": "judge,last_number", "judge_url": "llm://judge"}
        url = f"http://127.0.0.1:{server.server_port}"
        documents.save(LlmEndpoint(url=f"{url}/v1", api_key="hush", model="m"), "judge")
        result, count = finetune.instruct(**values), len(asked)
        finetune.instruct(**values, promote="live", promote_metric="judge")
        judged = list(asked)
        finetune.instruct(**values | {"judge_url": f"{url}/elsewhere", "judge_model": "m"})
        server.shutdown()

    assert result["metrics"]["validation"]["judge"] == result["baseline"]["validation"]["judge"] == 0.25
    assert len(judged) == count == len(set(map(str, judged)))
    assert {each[:2] for each in asked} == {
        ("/v1/chat/completions", "Bearer hush"),
        ("/elsewhere/chat/completions", None),
    }
    assert "judge (model-labelled) 0.250" in result["headline"]


@pytest.mark.parametrize(
    ("reference", "output", "score"),
    [
        ('{"a": 1, "b": {"c": "x"}}', '{"b": {"c": "x"}, "a": 1.0}', 1),
        ('{"a": 1, "b": {"c": "x"}}', '{"a": true, "b": {"c": "x"}}', 1 / 2),
        ('{"a": 1}', '{"a": 1, "b": null, "c": 2}', 1 / 3),
        ('{"a": [{"k": 1}, {"k": 2}, {"k": 3}]}', '{"a": [{"k": 3}, {"k": 2}]}', 2 / 3),
        ('{"a": []}', '{"a": []}', 1),
        ('{"a": 1}', '{"a": 1', 0),
        ("yes", "yes", None),
    ],
)
def test_json_is_scored_field_by_field(reference, output, score):
    assert json_fields(reference, output) == score


def test_json_answers_get_that_score_unasked_with_the_fields_that_go_wrong(glue, tiny_lm, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": {"a": 1, "n": n % 7}} for n in range(80)])
    values = {"data": str(tmp_path / "rows.jsonl"), "model": str(tiny_lm), "gpus": 0, "max_new_tokens": 20}

    result = finetune.instruct(**values, lora_rank=0, lr=1e-2, max_steps=40, promote="x", promote_metric="json_fields")

    assert 0.5 <= result["metrics"]["validation"]["json_fields"] < 1
    assert result["baseline"]["validation"]["json_fields"] == 0
    assert result["promotion"]["metric"] == "json_fields"
    table = Path(result["report"]).read_text().partition("The fields that went wrong")[2].partition("</table>")[0]
    assert "<td>n</td>" in table
    assert "<td>a</td>" not in table


@pytest.mark.parametrize(
    "body",
    [
        "[{'hit': a == b, 'red_hit': a == b if a == 'red' else None} for a, b in pairs]",
        "{'hit': [a == b for a, b in pairs], 'red_hit': [a == b if a == 'red' else None for a, b in pairs]}",
    ],
)
def test_a_function_may_name_several_numbers_and_give_a_row_none(mine, rows, body):
    mine.write_text(
        f"def both(inputs, references, outputs):\n    pairs = list(zip(references, outputs))\n    return {body}"
    )

    finetune.text(**rows | {"max_steps": 1}, tag="best")

    result = finetune.text(**rows, metrics="mine.py:both", promote="best", promote_metric="hit")

    scores = result["metrics"]["validation"]
    assert scores["hit"] == pytest.approx(scores["accuracy"])
    assert 0 < result["own_metrics"]["red_hit"]["rows"]["validation"] < scores["rows"]
    assert result["promotion"]["metric"] == "hit"
