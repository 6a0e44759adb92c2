"""How far a language model has moved: the general prompts, the guard's rows, and replay."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefect_finetune.coordinator.form_flow import plan
from prefect_finetune.errors import InputError
from prefect_finetune.flows import evaluate, finetune
from prefect_finetune.kinds.chat.general import PROMPTS, Moved
from prefect_finetune.spec.records import Forgetting
from tests.support.bench import assert_same_gradients, rows_of, run_here
from tests.support.kinds import LETTERS, preferences
from tests.support.language import FACT_ROWS, FACTS, make_language_model, make_pairs, plain_training, summed_loss
from tests.support.samples import write_rows

QUESTIONS = [
    {"question": animal, "choices": [sound, "zzz qqq", "x"][:: (-1) ** place], "answer": 2 * (place % 2)}
    for place, (animal, sound) in enumerate(FACTS.items())
]


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    """A model that knows the facts."""
    folder = make_language_model(tmp_path_factory.mktemp("knowing"))
    plain_training(folder, FACT_ROWS, steps=40, batch_size=8, lr=1e-2)[1].save_pretrained(folder)
    return folder


def _answer_logits(folder, general):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt, answer = tokenizer([f"### User:\n{general.prompt}\n### Assistant:\n", general.answer])["input_ids"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt + answer])).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(1)


def test_the_distance_from_the_base_is_the_kl_on_the_general_answers(bench, tiny_lm):
    dataset = bench.conversations(FACT_ROWS)
    model = bench.train(dataset, tiny_lm, max_steps=5, lr=1e-2)

    scores = bench.evaluate(dataset, model, max_new_tokens=2)

    moved = Moved.model_validate_json(Path(scores.uri, "general.json").read_text())
    own, base = (torch.cat([_answer_logits(folder, each) for each in PROMPTS]) for folder in (model.uri, tiny_lm))
    assert moved.summary.kl == pytest.approx((base.exp() * (base - own)).sum(1).mean().item(), rel=1e-4)
    assert moved.summary.kl > 0.1
    assert len(moved.answers) == len(PROMPTS)


def test_a_general_prompt_is_answered_by_its_answer_and_not_by_repeating_it():
    assert all(each.is_answered_by(each.answer) and not each.is_answered_by(each.prompt) for each in PROMPTS)
    concerns = [
        Moved(summary=Forgetting(prompts=24, kl=1, right=right, base_right=20), answers=[]).concern for right in (19, 2)
    ]
    assert concerns[0] is None
    assert "answers 2 of 24 simple general questions, and its base 20" in concerns[1]


@pytest.mark.parametrize(
    "layout",
    [
        lambda q, c, a: {"question": q, "choices": c, "answer": a},
        lambda q, c, a: {"Question": q, "Options": c, "Answer": "abc"[a]},
        lambda q, c, a: {"question": q, "options": c, "label": a + 1},
        lambda q, c, a: {"question": q, "choices": c, "answer": c[a]},
        lambda q, c, a: {"question": q, "choices": {"text": c, "label": ["A", "B", "C"]}, "answerKey": "ABC"[a]},
        lambda q, c, a: {"question": q, "A": c[0], "B": c[1], "C": c[2], "answer": "ABC"[a]},
        lambda q, c, a: {"answer": f"({'ABC'[a]})", "C": c[2], "B": c[1], "A": c[0], "question": q},
        lambda q, c, a: {"question": q, "choices": c, "answer": float(a)},
    ],
)
def test_every_layout_gives_the_same_questions(bench, layout):
    dataset = bench.conversations([layout(*row.values()) for row in QUESTIONS])
    found = [(json.loads(row["prompt"])[0]["choices"], row["label"]) for row in rows_of(dataset.uri, "validation")]
    assert found == [(row["choices"], FACTS[row["question"]]) for row in QUESTIONS]
    assert dataset.info.metrics[0] == "accuracy"


def test_answers_that_could_count_from_0_or_from_1_are_refused(bench):
    with pytest.raises(InputError, match="its place from 0 or its place from 1"):
        bench.conversations([row | {"answer": 1 + place % 2} for place, row in enumerate(QUESTIONS)])


def test_answers_that_name_no_choice_are_refused_and_the_advice_works(bench):
    rows = [row | {"answer": "the loud one"} for row in QUESTIONS]
    with pytest.raises(InputError, match=r'does not name a row.* text_columns to "question"'):
        bench.of_rows(rows, kind="instruct")
    assert "accuracy" not in bench.of_rows(rows, kind="instruct", text_columns="question").info.metrics


def test_choices_that_lack_a_column_are_refused(bench):
    with pytest.raises(InputError, match='missing among its choices, "A", "C"'):
        bench.conversations([{"question": name, "A": "x", "C": "y", "answer": "A"} for name in FACTS])


def test_a_model_chooses_what_it_knows(bench, knowing):
    wrongly_keyed = [row | {"answer": 1} for row in QUESTIONS[:2]]
    scores = bench.evaluate(bench.conversations(QUESTIONS[2:] + wrongly_keyed), knowing, answer_rows=0)
    assert [row["accuracy"] for row in rows_of(scores.uri, "predictions/validation")] == [1] * 6 + [0] * 2


def test_replayed_rows_have_their_share_of_the_loss(bench, tiny_lm):
    task = make_pairs(8)
    replay = {"replay": bench.conversations(FACT_ROWS), "replay_fraction": 0.5}
    loop, loss = bench.first_step(bench.conversations(task), tiny_lm, tokens=120, **replay)

    network, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_lm), AutoTokenizer.from_pretrained(tiny_lm)
    sums = [zip(*(summed_loss(network, tokenizer, row) for row in rows), strict=True) for rows in (task, FACT_ROWS)]
    assert_same_gradients(loop.model.network, loss, network, sum(0.5 * sum(each) / sum(count) for each, count in sums))


@pytest.mark.parametrize("kind", ["preference", "grpo"])
def test_other_kinds_replay_too(bench, tiny_lm, kind):
    sampled = {"rewards": LETTERS, "samples": 2, "max_new_tokens": 2} if kind == "grpo" else {}
    dataset = bench.of_rows(make_pairs(8) if sampled else preferences(8), kind=kind)
    facts = bench.conversations(FACT_ROWS)
    model = bench.train(dataset, tiny_lm, max_steps=8, lr=1e-2, replay=facts, replay_fraction=0.5, **sampled)
    scores = bench.evaluate(facts, model, answer_rows=0).as_evaluation
    assert scores.metrics["validation"]["loss"] < 0.7 * scores.baseline["validation"]["loss"]


@pytest.fixture
def values(api, store, knowing, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    monkeypatch.setenv("PREFECT_INTEGRATIONS_FINETUNE_BASE_FOLDER", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "task.jsonl", make_pairs(80))
    write_rows(tmp_path / "facts.jsonl", FACT_ROWS)
    shared = {"data": "task.jsonl", "validation_fraction": 0.4, "model": str(knowing), "gpus": 0, "precision": "fp32"}
    return shared | {"lora_rank": 0, "lr": 1e-2, "max_steps": 14, "max_new_tokens": 2}


def test_the_gate_rejects_a_model_that_got_worse_on_the_guard_rows(values):
    values |= {"guard_data": "facts.jsonl", "promote": "live"}

    harsh = finetune.instruct(**values)

    assert harsh["metrics"]["validation"]["loss"] < harsh["baseline"]["validation"]["loss"]
    assert harsh["metrics"]["guard"]["loss"] > harsh["baseline"]["guard"]["loss"] + 1
    assert harsh["promotion"]["outcome"] == "rejected"
    assert "worse than its base model on the guard rows" in harsh["promotion"]["reason"]
    assert harsh["headline"].startswith("Worse on the guard rows")
    assert "higher lr would make it forget" in harsh["findings"]["too few steps"]
    assert harsh["forgetting"]["kl"] > 0.1
    assert "General prompts before and after training" in Path(harsh["report"]).read_text()
    scored = {"model": f"@{harsh['model']['id']}", "data": f"@{harsh['dataset']['id']}", "max_new_tokens": 2, "gpus": 0}
    assert evaluate.model(**scored, guard_data="facts.jsonl", promote="live")["promotion"]["outcome"] == "rejected"
    allowed = finetune.instruct(**values, guard_margin=50)
    assert allowed["promotion"]["outcome"] == "promoted"
    assert not allowed["attempts"]


def test_no_replayed_row_is_scored_then_or_later(values):
    write_rows(Path("replay.jsonl"), FACT_ROWS[:3] + make_pairs(80)[:40])
    plain = plan(finetune.instruct, values)

    result = finetune.instruct(**values, replay_data="replay.jsonl", guard_data="facts.jsonl", tag="first")

    assert result["metrics"]["guard"]["rows"] == 5
    assert result["rows_left_out"]["guard"] == 3
    assert result["rows_left_out"]["validation"] > 5
    assert not any(each["check"] == "trained rows" and each["status"] == "warning" for each in plain["checks"])
    later = evaluate.model(model="@first", data="facts.jsonl", answer_rows=0, gpus=0)
    assert later["metrics"]["validation"]["rows"] == 5


@pytest.mark.parametrize("parameter", ["guard_data", "replay_data"])
def test_rows_that_cannot_serve_are_refused_in_the_plan(values, parameter):
    write_rows(Path("long.jsonl"), [{"prompt": "word " * 100, "completion": "no"}])
    for file, message in {"missing.jsonl": "no file", "long.jsonl": "no room for an answer"}.items():
        with pytest.raises(InputError, match=f"^{parameter}: .*{message}"):
            plan(finetune.instruct, values | {parameter: file})
