"""label/rows, against a small endpoint on loopback and tiny models."""

import json
import time
import uuid
from email.utils import formatdate
from pathlib import Path

import httpx
import pandas as pd
import pytest
from prefect.runtime import flow_run
from prefect.states import Cancelling
from transformers import pipeline

from prefect_finetune import api as steps
from prefect_finetune.blocks import LlmEndpoint, documents
from prefect_finetune.data.choices import Choices
from prefect_finetune.errors import Cancelled, InputError, LimitReached
from prefect_finetune.flows import finetune, label
from prefect_finetune.scores import endpoint as client
from prefect_finetune.scores.judge import Judge
from tests.support.bench import rows_of
from tests.support.http import Handler, serving
from tests.support.intents import CLASSES, RECIPE, intents, sheet
from tests.support.samples import make_model, write_rows

LABELS = "stop,go,wait"


class Teacher:
    """It reads the colour. Like a reasoning model, it refuses a temperature."""

    def __init__(self):
        self.asked = []
        self.faults = {}
        """By text, the answers that come before the right one."""

    def answer(self, request, body):
        text = body["messages"][-1]["content"]
        self.asked.append((time.monotonic(), text))
        if "temperature" in body or request.headers["Authorization"] != "Bearer hush":
            return request.reply({"error": {"message": "Unsupported"}}, 400 if "temperature" in body else 401)
        if self.faults.get(text):
            return request.reply(*self.faults[text].pop(0))
        reply = next((f"**{name.title()}.**" for cue, name in CLASSES.items() if cue in text), "I cannot tell")
        usage = {"prompt_tokens": 90, "completion_tokens": 5}
        return request.reply({"choices": [{"message": {"content": reply}}], "usage": usage})


@pytest.fixture
def teacher():
    teacher = Teacher()

    class Endpoint(Handler):
        def answer(self):
            teacher.answer(self, json.loads(self.body()))

    with serving(Endpoint) as teacher.url:
        yield teacher


@pytest.fixture
def run(here, teacher, tmp_path):
    def run(rows, block=(), **values):
        name = uuid.uuid4().hex
        documents.save(LlmEndpoint(**{"url": teacher.url, "api_key": "hush", "model": "big"} | dict(block)), name)
        return label.rows(data=sheet(tmp_path / "rows.csv", rows), teacher=f"llm://{name}", **values)

    return run


def unlabelled(count):
    return [{"text": row["text"]} for row in intents(count)]


def test_a_student_is_scored_on_peoples_labels_beside_its_teacher(run, teacher, tiny_model, tmp_path):
    truth = intents(300, unclear=0.1)
    rows = [{"id": n, "text": row["text"], "Intent": "" if n % 5 else row["label"]} for n, row in enumerate(truth)]
    values = {"block": {"input_price": 10, "output_price": 20}, "tag": "taught", "output": str(tmp_path / "out.csv")}
    made = run(rows, **values)

    is_clear = [any(cue in row["text"] for cue in CLASSES) for row in truth]
    labelling = made["labelling"]
    assert labelling["labelled_by_people"] == made["dataset"]["rows"]["validation"] == 60
    assert labelling["model_labelled"] == sum(is_clear) - sum(is_clear[::5])
    assert labelling["unusable"] == 240 - labelling["model_labelled"]
    assert labelling["teacher_scores"]["accuracy"] == pytest.approx(sum(is_clear[::5]) / 60)
    assert labelling["dollars_per_row"] == pytest.approx(0.001)
    written = pd.read_csv(tmp_path / "out.csv").fillna("")
    assert list(written) == ["id", "text", "Intent", "labelled_by"]
    assert set(written.labelled_by) == {"a person", "model: big", ""}
    assert list(written.Intent[written.Intent != ""]) == [truth[n]["label"] for n in written.id[written.Intent != ""]]

    assert len(teacher.asked) == labelling["asked"] == 300
    assert run(rows, **values)["dataset"] == made["dataset"] | {"cached": True}
    assert run([*rows, {"id": 300, "text": "one more red row"}], **values | {"tag": None})["labelling"]["asked"] == 1
    assert len(teacher.asked) == 301

    student = finetune.text(data="@taught", model=str(tiny_model), max_eval_rows=50, **RECIPE)
    assert student["metrics"]["validation"]["accuracy"] > 0.8
    scored = rows_of(f"{student['evaluation']['uri']}/predictions", "validation")
    clear = sum(any(cue in row["text"] for cue in CLASSES) for row in scored)
    assert student["teacher"]["validation"]["accuracy"]["score"] == pytest.approx(clear / 50)
    assert "model-labelled" not in student["findings"]
    assert "$1.00 for 1,000 rows" in Path(student["report"]).read_text()


def test_without_peoples_labels_a_score_is_called_model_labelled(run, tiny_model):
    run(unlabelled(60), labels=LABELS, tag="taught")
    student = finetune.text(data="@taught", model=str(tiny_model), **RECIPE | {"max_steps": 1})
    assert "agreement with big" in student["findings"]["model-labelled"]
    assert "teacher" not in student


def test_one_bad_reply_loses_one_row_and_waits_are_kept(run, teacher, monkeypatch):
    monkeypatch.setattr(client, "_RETRY_SECONDS", (0, 0))
    rows = unlabelled(30)
    texts = [row["text"] for row in rows]
    teacher.faults = {
        texts[0]: [({}, 429, {"Retry-After": "1"})],
        texts[4]: [(b"<html>",)],
        texts[5]: [({"error": "too long"}, 400)],
        texts[6]: [({}, 500)] * 3,
        texts[7]: [({}, 503)],
        texts[8]: [({"choices": [{"message": {"content": None}}]},)],
    }
    assert run(rows, labels=LABELS)["labelling"]["unusable"] == 4
    (first, _), (second, again), *_ = teacher.asked
    assert again == texts[0]
    assert second - first >= 1

    teacher.asked.clear()
    assert run(rows, labels=LABELS)["labelling"]["unusable"] == 3
    assert [text for _, text in teacher.asked] == [texts[6]], "only the server's own fault is tried again"


def test_a_wait_may_be_a_date():
    date = formatdate(time.time() + 100, usegmt=True)
    assert client._retry_after(httpx.Response(429, headers={"Retry-After": date})) == pytest.approx(100, abs=30)
    assert client._retry_after(httpx.Response(429, headers={"Retry-After": "soon"})) is None


def test_rate_and_cost_are_limited_and_nothing_paid_for_is_lost(run, teacher):
    rows = unlabelled(20)
    with pytest.raises(InputError, match="max_requests: 20 texts are still to be asked"):
        run(rows, labels=LABELS, max_requests=19)
    with pytest.raises(InputError, match="has no prices"):
        run(rows, labels=LABELS, max_cost=1)
    assert teacher.asked == []

    block = {"input_price": 10, "output_price": 20, "requests_per_minute": 600}
    began = time.monotonic()
    with pytest.raises(LimitReached, match="max_cost"):
        run(rows, block, labels=LABELS, max_cost=0.0105)
    assert len(teacher.asked) == 10
    assert teacher.asked[-1][0] - began >= 0.9
    assert run(rows, block, labels=LABELS)["labelling"]["asked"] == 10


def test_a_cancel_in_the_ui_ends_the_asking_and_keeps_the_replies(run, teacher, api, monkeypatch):
    rows = unlabelled(20)
    tell = client.tell_progress

    def cancel_at_the_sixth(fraction, doing):
        if fraction == 0.25:
            api.set_flow_run_state(flow_run.id, Cancelling())
        tell(fraction, doing)

    with monkeypatch.context() as patch:
        patch.setattr("prefect_finetune.nodes.cancels._ASKING_SECONDS", 0)
        patch.setattr(client, "tell_progress", cancel_at_the_sixth)
        with pytest.raises(Cancelled):
            run(rows, {"requests_at_once": 1}, labels=LABELS)

    asked = len(teacher.asked)
    assert asked in (5, 6), "the sixth may be on its way"
    assert run(rows, labels=LABELS)["labelling"]["asked"] == 20 - asked


def test_mistakes_are_named(run, teacher):
    rows = unlabelled(30)
    some = [row | {"label": "halt" if number < 2 else ""} for number, row in enumerate(rows)]
    for given, values, problem in [
        (rows, {}, "labels: name those"),
        (rows, {"labels": "stop"}, "at least two"),
        (some, {"labels": LABELS}, 'people have also used "halt"'),
        (intents(30), {}, "people have labelled every row"),
        (rows, {"labels": "spam,ham"}, "for 30 of 30 rows it gave none of the labels"),
        (rows, {"labels": LABELS, "block": {"api_key": "wrong"}}, "status 401"),
        (rows, {"labels": LABELS, "block": {"temperature": 0}}, "status 400: .*Unsupported"),
    ]:
        with pytest.raises(InputError, match=problem):
            run(given, **values)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("book_restaurant", "BookRestaurant"),
        ('Label: "C++".\nBecause.', None),
        ("C++", "C++"),
        ("Answer: **Other**", "other"),
        ("It is not other", None),
        ("", None),
    ],
)
def test_a_reply_is_a_label_or_nothing(reply, expected):
    assert Choices.of(["BookRestaurant", "C++", "other=anything else"]).named_in(reply) == expected


def test_a_judges_bad_reply_loses_one_row(bench, teacher):
    judge = Judge(client.Endpoint("judge_url", teacher.url, "big", "hush"), None, bench.store)
    for output, reply in {"a": "Yes", "b": "no.", "c": "Perhaps"}.items():
        row = json.dumps({"input": "q", "reference": "a", "output": output})
        teacher.faults[row] = [({"choices": [{"message": {"content": reply}}]},)]
    assert judge(["q"] * 3, ["a"] * 3, ["a", "b", "c"]) == [True, False, None]


def test_a_model_teaches_its_own_labels_or_any_by_entailment(here, tiny_model, tmp_path):
    finetune.text(data=sheet(tmp_path / "own.csv", intents(300, 1)), model=str(tiny_model), tag="big", **RECIPE)
    data = sheet(tmp_path / "rows.csv", unlabelled(40))
    label.rows(data=data, teacher="@big", gpus=0, output=str(tmp_path / "out.csv"))
    assert list(pd.read_csv(tmp_path / "out.csv").label) == [row["label"] for row in intents(40)]
    more = sheet(tmp_path / "more.csv", unlabelled(45))
    assert label.rows(data=more, teacher="@big", gpus=0)["labelling"]["asked"] == 5
    with pytest.raises(InputError, match="the teacher knows only"):
        label.rows(data=data, teacher="@big", labels="spam,ham", gpus=0)

    entailment = str(make_model(tmp_path / "nli", ["contradiction", "entailment"], seed=3))
    label.rows(data=data, teacher=entailment, labels="cat,dog=old tree", gpus=0, output=str(tmp_path / "nli.csv"))
    written = pd.read_csv(tmp_path / "nli.csv")
    model = pipeline("text-classification", entailment, top_k=None)

    def entailed(text, topic):
        (scores,) = model([{"text": text, "text_pair": f"This text is about {topic}."}])
        return next(each["score"] for each in scores if each["label"] == "entailment")

    expected = ["cat" if entailed(text, "cat") >= entailed(text, "old tree") else "dog" for text in written.text]
    assert list(written.label) == expected


def test_a_log_of_chats_is_read_as_a_classification(tmp_path):
    def chat(text, answer):
        turns = [("system", "Route it."), ("user", text), ("assistant", answer)]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    rows = intents(40)
    write_rows(tmp_path / "log.jsonl", [*(chat(row["text"], row["label"]) for row in rows), {"messages": "broken"}])
    write_rows(tmp_path / "plain.jsonl", rows)
    log, plain = (
        steps.inspect(steps.DataSource(data=str(tmp_path / name), kind="classification"))
        for name in ("log.jsonl", "plain.jsonl")
    )
    assert log["labels"] == plain["labels"]
    assert log["examples"] == plain["examples"]
    assert log["skipped"] == 1
