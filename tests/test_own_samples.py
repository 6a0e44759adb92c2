"""Rewards and teachers: the losses against TRL's, the samples, and the refusals. test_kinds.py has what kinds share."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefect_finetune import api as finetune
from prefect_finetune.coordinator.form_flow import plan
from prefect_finetune.engine import train
from prefect_finetune.engine.batches import split_batch
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import InputError, NoGradient
from prefect_finetune.flows import evaluate
from prefect_finetune.flows import finetune as flows
from prefect_finetune.kinds.chat.engine import decoding
from prefect_finetune.kinds.grpo.engine.objective import PATIENCE, advantages_of
from prefect_finetune.lineage.garbage import Ages, find_garbage
from prefect_finetune.store import open_store
from tests.support.bench import accumulate, assert_same_gradients, history, rows_of, run_here
from tests.support.kinds import LETTERS
from tests.support.language import CHATML, FACT_ROWS, make_language_model, make_pairs
from tests.support.rewards import letters
from tests.support.samples import write_rows

ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}


def set_up(bench, dataset, model, packed=True, **recipe):
    AcceleratorState._reset_state(reset_partial_state=True)
    session = Session(bench.scratch(), bench.events.append)
    loop, *_ = train.set_up(bench.train_job(dataset, model, **recipe), bench.store, session)
    if packed:
        loop.model.enable_packing(loop.strategy, [loop.train], session)
    assert loop.model.padded != packed
    return loop


def samples_of(loop, step):
    """Return the step's rows, and the answers to each."""
    batch = loop.schedule.batch(step)
    options = loop.model.sampling.model_copy(update={"seed": loop.schedule.sampling_seed(step)})
    return batch, loop.model.write(loop.strategy, loop.train, batch, options)


def as_trl_has_them(loop, batch, groups):
    from trl.trainer.utils import pad

    prompts = [loop.train.row(row).tolist() for row, answers in zip(batch, groups, strict=True) for _ in answers]
    completions = [each.tokens + each.end for answers in groups for each in answers]
    inputs = {"num_items_in_batch": torch.tensor(sum(map(len, completions)))}
    for name, rows, side in (("prompt", prompts, "left"), ("completion", completions, "right")):
        inputs[f"{name}_ids"] = pad(list(map(torch.tensor, rows)), padding_side=side)
        inputs[f"{name}_mask"] = pad([torch.ones(len(each), dtype=torch.long) for each in rows], padding_side=side)
    return inputs


@pytest.fixture(scope="module")
def warmed_up(tmp_path_factory):
    """Its answers end at different places, and some are the same."""
    from tests.support.language import plain_training

    folder = make_language_model(tmp_path_factory.mktemp("warm"))
    plain_training(folder, FACT_ROWS, steps=25, batch_size=8, lr=1e-2)[1].save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("packed", "temperature"), [(True, 1), (True, 0.7), (False, 1)])
def test_the_loss_of_rewards_and_its_gradients_are_trls(bench, warmed_up, tmp_path, packed, temperature):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sampling = {"samples": 6, "max_new_tokens": 9, "temperature": temperature}
    loop = set_up(
        bench, bench.of_rows(FACT_ROWS, kind="grpo"), warmed_up, packed, rewards=LETTERS, tokens=150, **sampling
    )
    batch, groups = samples_of(loop, 0)
    loss = accumulate(loop).item()

    references = [FACT_ROWS[row]["completion"] for row in batch]
    texts = [[each.text for each in answers] for answers in groups]
    rewards = torch.tensor([letters(None, [wanted] * 6, own) for wanted, own in zip(references, texts, strict=True)])
    inputs = as_trl_has_them(loop, batch, groups) | {"advantages": (rewards - rewards.mean(1, keepdim=True)).flatten()}
    settings = GRPOConfig(tmp_path, loss_type="dapo", beta=0, scale_rewards="none", temperature=temperature, **ON_A_CPU)
    theirs = AutoModelForCausalLM.from_pretrained(warmed_up)
    tokenizer = AutoTokenizer.from_pretrained(warmed_up)
    trainer = GRPOTrainer(theirs, letters, settings, Dataset.from_list(FACT_ROWS), processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1

    assert any(len(set(own)) < len(own) for own in texts), "no answer is repeated"
    assert {each.stopped for answers in groups for each in answers} == {True, False}
    assert_same_gradients(loop.model.network, loss, theirs, trainer._compute_loss(theirs.train(), inputs))


@pytest.mark.parametrize("packed", [True, False])
def test_the_loss_of_a_teacher_and_its_gradients_are_trls(bench, warmed_up, tiny_lm, tmp_path, packed):
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    dataset = bench.of_rows(FACT_ROWS, kind="distill")
    loop = set_up(bench, dataset, warmed_up, packed, teacher=tiny_lm, max_new_tokens=9, tokens=100)
    inputs = as_trl_has_them(loop, *samples_of(loop, 0))
    loss = accumulate(loop).item()

    theirs, teacher = map(AutoModelForCausalLM.from_pretrained, (warmed_up, tiny_lm))
    trainer = DistillationTrainer(
        model=theirs,
        teacher_model=teacher,
        args=DistillationConfig(tmp_path, beta=1, temperature=1, **ON_A_CPU),
        train_dataset=Dataset.from_list(FACT_ROWS),
        processing_class=AutoTokenizer.from_pretrained(warmed_up),
    )
    expected = trainer.compute_loss(theirs.train(), inputs, num_items_in_batch=inputs["num_items_in_batch"])
    assert_same_gradients(loop.model.network, loss, theirs, expected)


def test_a_sample_depends_on_its_row_and_step_and_its_prompt_is_read_once(bench, tiny_lm, monkeypatch):
    dataset = bench.of_rows(make_pairs(6), kind="grpo")
    recipe = {"rewards": LETTERS, "samples": 4, "max_new_tokens": 5}
    whole, halves = (set_up(bench, dataset, tiny_lm, batch_size=size, **recipe) for size in (6, 3))
    read = []
    logits_of = decoding.logits_of
    monkeypatch.setattr(decoding, "logits_of", lambda *given: read.append(given[2]) or logits_of(*given))

    first = dict(zip(*samples_of(whole, 0), strict=True))

    prompts = [whole.train.row(row) for row in range(6)]
    assert len(read[0].lengths) == 6
    assert len(read[0].computed) <= sum(map(len, prompts)) - 5 * len("### User:\n")
    assert all(first[row] == answers for row, answers in zip(*samples_of(halves, 0), strict=True))
    assert all(first[row] != answers for row, answers in zip(*samples_of(whole, 1), strict=True))
    assert all(len({each.text for each in answers}) > 1 for answers in first.values())


def test_a_group_stays_on_its_rank_whatever_the_budget():
    lengths = np.array([9, 3, 5, 5, 7, 2, 2, 8])
    groups = np.array([4, 4, 1, 1, 9, 9, 9, 0])
    ranks = [
        [np.concatenate(share).tolist() for share in split_batch(np.arange(8), lengths, 2, budget, False, groups)]
        for budget in (9, 100)
    ]
    assert ranks[0] == ranks[1] == [[0, 1, 2, 3], [7, 4, 5, 6]]


def test_equal_and_missing_rewards_give_no_advantage():
    rewards = np.array([[0.1, 0.1, 0.1], [1, np.nan, 0], [np.nan] * 3, [np.nan, 2, np.nan]])
    assert advantages_of(rewards).tolist() == [[0, 0, 0], [0.5, 0, -0.5], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"prompt": "Why?"}, ""),
        ({"question": "Why?", "answer": 4}, "4"),
        ({"prompt": [{"role": "user", "content": "Why?"}], "solution": "So."}, "So."),
        ({"Prompt": "Why?", "Reference": ""}, ""),
        ({"messages": [{"role": "user", "content": "Why?"}]}, ""),
        ({"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]}, "So."),
        ({"prompt": "Why?", "ground_truth": {"a": 1}}, '{"a": 1}'),
    ],
)
def test_prompts_are_read_with_or_without_references(bench, row, reference):
    (stored,) = rows_of(bench.of_rows([row], kind="grpo").uri, "train")
    assert json.loads(stored["prompt"]) == [{"role": "user", "content": "Why?"}]
    assert stored["label"] == reference


def test_answers_alone_are_no_prompts(bench):
    with pytest.raises(InputError, match="Set text_columns to the prompt's columns"):
        bench.of_rows([{"answer": "Four."}], kind="grpo")


def test_a_prompt_does_not_lose_its_choices_in_silence(bench):
    rows = [{"question": "Why?", "choices": ["So.", "No."], "answer": "A"}]
    with pytest.raises(InputError, match=r"would not see a row's choices\. Set text_columns=question,choices"):
        bench.of_rows(rows, kind="grpo")
    (stored,) = rows_of(bench.of_rows(rows, kind="grpo", text_columns="question,choices").uri, "train")
    assert re.fullmatch(r"Why\?\s+.*So\..*No\..*", json.loads(stored["prompt"])[0]["content"])


@pytest.fixture
def values(api, store, tiny_lm, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    monkeypatch.setenv("PREFECT_INTEGRATIONS_FINETUNE_BASE_FOLDER", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", make_pairs(40))
    shared = {"data": "rows.jsonl", "validation_fraction": 0.3, "model": str(tiny_lm), "gpus": 0, "precision": "fp32"}
    return shared | {"max_new_tokens": 4}


def reward(body, top=""):
    Path("mine.py").write_text(f"{top}\ndef mine(inputs, references, outputs):\n    {body}\n")
    return "mine.py:mine"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1 / len(each) for each in outputs]", "rewards: mine failed .ZeroDivisionError"),
        ("return 1.0", "rewards: mine must give a list, with a number for each answer"),
        ("return [1.0]", "rewards: mine must give one number, or one for each row"),
        ("return [float('inf')] * len(outputs)", "rewards: mine gave an infinite number"),
        ("return [len(open('rows.jsonl').read())] * len(outputs)", "FileNotFoundError.* Only its own file and"),
    ],
)
def test_a_reward_that_fails_does_so_in_the_plan(values, body, message):
    with pytest.raises(InputError, match=message):
        plan(flows.grpo, values | {"rewards": reward(body)})


def test_a_built_in_reward_needs_its_references(values):
    write_rows(Path("rows.jsonl"), [{"prompt": row["prompt"]} for row in make_pairs(40)])
    with pytest.raises(InputError, match=r"no references, which .*exact_match.* Set label_column"):
        plan(flows.grpo, values | {"rewards": "exact_match"})
    with pytest.raises(InputError, match='Did you mean "valid_json"'):
        plan(flows.grpo, values | {"rewards": "valid_jsn"})


def test_rewards_follow_an_instruct_run_travel_with_their_imports_and_are_in_the_key(values, store):
    warm = flows.instruct(**values, max_steps=3, tag="warm")
    Path("how_long.py").write_text("WANTED = 2\n")
    body = "return [{'short': -abs(len(each) - WANTED), 'kind': each.count('e') or None} for each in outputs]"
    values |= {"model": "@warm", "max_steps": 3, "rewards": f"{reward(body, 'from how_long import WANTED')},chrf"}

    result = flows.grpo(**values)

    store = open_store(str(store))
    model = store.load(f"models/{result['model']['id']}")
    assert model.as_model.base_model == warm["model"]["id"]
    (script,) = model.as_model.extras
    assert set(store.load(script).manifest.files) == {"0/mine.py", "0/how_long.py"}
    assert all(set(step["figures"]) == {"reward", "equal_groups", "answer_tokens"} for step in history(model)["steps"])
    assert {"reward", "short_reward", "chrf_reward", "answer_tokens"} <= result["metrics"]["validation"].keys()
    page = Path(result["report"]).read_text()
    assert all(text in page for text in ("Rewards of model", "Answers before and after training", "mine, chrf"))
    again = evaluate.model(
        model=f"@{model.id}", data=f"@{result['dataset']['id']}", rewards=values["rewards"], max_new_tokens=4, gpus=0
    )
    assert again["evaluation"]["cached"]
    finetune.tag(model.id, "kept")
    unneeded = [each.path for each in find_garbage(store, Ages(abandoned=0, unused=0))]
    assert unneeded
    assert script not in unneeded
    assert plan(flows.grpo, values)["cached"]["model"]
    Path("how_long.py").write_text("WANTED = 3\n")
    assert not plan(flows.grpo, values)["cached"]["model"]


def test_a_run_that_gets_no_gradient_stops_and_says_why(bench, tiny_lm):
    recipe = {"rewards": "exact_match", "samples": 2, "max_new_tokens": 2, "batch_size": 2}
    dataset = bench.of_rows(FACT_ROWS, kind="grpo")
    for planned, taken in ((500, PATIENCE), (3, 3)):
        message = rf"In {taken} steps, .* the same reward \(0 on average\).* cut at max_new_tokens=2"
        with pytest.raises(NoGradient, match=message):
            bench.train(dataset, tiny_lm, max_steps=planned, eval_steps=500, **recipe)


def test_a_run_that_has_nothing_left_to_learn_keeps_its_model(bench, tiny_lm, tmp_path):
    body = "calls.append(1)\n    return [place * (len(calls) < 5) for place in range(len(outputs))]"
    (tmp_path / "mine.py").write_text(f"calls = []\ndef mine(inputs, references, outputs):\n    {body}\n")
    recipe = {"rewards": f"{tmp_path}/mine.py:mine", "samples": 2, "max_new_tokens": 2, "batch_size": 2}
    model = bench.train(bench.of_rows(FACT_ROWS, kind="grpo"), tiny_lm, max_steps=500, eval_steps=500, **recipe)
    assert model.as_model.training.steps == 2 + PATIENCE
    assert f"Stopped early after step {2 + PATIENCE}, since all answers to a prompt had got the same" in bench.notes


def test_the_plan_counts_the_teacher_and_refuses_another_tokenizer(values, tiny_teacher, tmp_path):
    planned = plan(flows.distill, values | {"teacher": str(tiny_teacher)})
    assert (
        planned["workload"]["teacher_parameters"] == AutoModelForCausalLM.from_pretrained(tiny_teacher).num_parameters()
    )
    assert planned["memory"]["parts"]["teacher"]

    other = make_language_model(tmp_path / "other")
    rules = json.loads((other / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(rules))
    refusals = {
        str(other): "have different tokenizers",
        "llm://big": "an endpoint",
        values["model"]: "the model itself",
    }
    for teacher, message in refusals.items():
        with pytest.raises(InputError, match=f"^teacher: .*{message}"):
            plan(flows.distill, values | {"teacher": teacher})


def test_a_student_without_a_chat_template_takes_its_teachers(bench, tiny_lm, tmp_path):
    teacher = make_language_model(tmp_path / "teacher", template=CHATML, hidden_size=32)
    student = bench.train(
        bench.of_rows(FACT_ROWS, kind="distill"), tiny_lm, teacher=teacher, max_steps=1, max_new_tokens=2
    )
    assert AutoTokenizer.from_pretrained(student.uri).chat_template == CHATML
