"""Preference tuning: its layouts, its loss against TRL's, and its reference. test_kinds.py has all that kinds share."""

import gzip
import json
import math
import signal

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefect_finetune.coordinator.form_flow import plan
from prefect_finetune.engine import train
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.train import attach_references
from prefect_finetune.errors import FinetuneError, InputError
from prefect_finetune.flows import evaluate, finetune
from prefect_finetune.launch.engine import run_engine
from tests.support.bench import accumulate, assert_same_steps, history, rows_of, run_here, signal_ranks_at
from tests.support.kinds import preferences
from tests.support.language import FACT_ROWS, make_language_model
from tests.support.reading import read
from tests.support.samples import write_rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


LAYOUTS = {
    "TRL, text": lambda p, c, r: {"prompt": p, "chosen": c, "rejected": r},
    "TRL, messages": lambda p, c, r: {"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]},
    "TRL, implicit text": lambda p, c, r: {"chosen": f"{p} {c}", "rejected": f"{p} {r}"},
    "TRL, implicit messages": lambda p, c, r: {"chosen": [user(p), assistant(c)], "rejected": [user(p), assistant(r)]},
    "UltraFeedback": lambda p, c, r: {
        "prompt": p,
        "chosen": [user(p), assistant(c)],
        "rejected": [user(p), assistant(r)],
        "messages": [user(p), assistant(c)],
    },
    "Anthropic": lambda p, c, r: {
        "chosen": f"\n\nHuman: {p}\n\nAssistant: {c}",
        "rejected": f"\n\nHuman: {p}\n\nAssistant: {r}",
    },
    "Alpaca": lambda p, c, r: {"Instruction": p, "input": "", "output": "unused", "Rejected": r, "Chosen": c},
    "ShareGPT": lambda p, c, r: {
        "conversations": [{"from": "human", "value": p}],
        "chosen": {"from": "gpt", "value": c},
        "rejected": {"from": "gpt", "value": r},
    },
    "OpenAI": lambda p, c, r: {
        "input": {"messages": [user(p)], "tools": []},
        "preferred_output": [assistant(c)],
        "non_preferred_output": [assistant(r)],
    },
}
TRIPLES = [(f"Is {n} odd?", f"Yes, {n} is.", f"No. {n} is not.") for n in (1, 3, 5, 7)]


def pairs(bench, rows, **options):
    write_rows((folder := bench.scratch()) / "train.jsonl", rows)
    write_rows(folder / "validation.jsonl", rows)
    return bench.dataset(folder, task=None, options=options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_every_layout_gives_the_same_pairs(bench, tmp_path, layout, form):
    frame, file = pd.DataFrame([LAYOUTS[layout](*each) for each in TRIPLES]), tmp_path / f"pairs.{form}"
    frame.to_json(file, orient="records", lines=True) if form == "jsonl" else frame.to_parquet(file)

    dataset = bench.dataset(file, task=None, for_training=False)

    assert dataset.info.task == "preference"
    found = [(json.loads(row["prompt"]), row["label"]) for row in rows_of(dataset.uri, "validation")]
    assert found == [([user(p)], {"chosen": c, "rejected": r}) for p, c, r in TRIPLES]


def test_named_columns_in_a_spreadsheet(reads):
    text = "Ask;Bad;Good\n" + "".join(f"{p};{r};{c}\n" for p, c, r in [*TRIPLES, ("Same?", "Yes.", " Yes.")])
    summary = reads(text, kind="preference", text_columns="ask", label_column="good,bad").summary
    assert summary["rows"] == 4
    assert summary["label_column"] == "Good,Bad"
    assert [(each["reason"], each["rows"]) for each in summary["skipped_rows"]] == [("has two equal answers", 1)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "no layout of preference pairs"),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]}, "row 1: .* differ before"),
        ({"prompt": "a", "chosen": [user("b")], "rejected": [user("c")]}, "does not end with a message of the role"),
        ({"prompt": [user("a"), assistant("b")], "chosen": "c", "rejected": "d"}, "ends with an answer already"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "tools": [{"name": "f"}]}, "it has tools"),
    ],
)
def test_what_is_no_pair_is_refused(bench, row, message):
    with pytest.raises(InputError, match=message):
        pairs(bench, [row, row], kind="preference")


@pytest.mark.parametrize(
    ("name", "rows", "skipped"),
    [("politeness_1100.json", 1094, 6), ("dpo_mix_sharegpt_250.json", 250, 0), ("orca_openai_284.jsonl", 284, 0)],
)
def test_the_real_files(real_data, reads, name, rows, skipped):
    summary = reads((real_data / "preference" / name).read_bytes(), name).summary
    assert summary["kind"] == "preference"
    assert summary["rows"] == rows
    assert summary["skipped"] == skipped


@pytest.mark.parametrize("packed", [True, False])
def test_the_loss_and_gradients_are_trls(bench, tmp_path, packed):
    from accelerate.state import AcceleratorState
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    # With nothing after the end token, where TRL would learn that text too.
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    folder, rows = make_language_model(tmp_path / "base", template=template), preferences(5)
    rows = [LAYOUTS["TRL, messages"](*row.values()) for row in rows]
    rows[0]["prompt"][:0] = [user("first"), assistant("an earlier answer")]
    AcceleratorState._reset_state(reset_partial_state=True)
    job = bench.train_job(pairs(bench, rows), folder, batch_size=5, beta=0.3, tokens=200, max_length=None)
    loop, inputs, _ = train.set_up(job, bench.store, session := Session(bench.scratch(), bench.events.append))
    if packed:
        loop.model.enable_packing(loop.strategy, [loop.train], session)
    attach_references(loop, inputs, bench.store)
    ours, theirs = loop.model.network, AutoModelForCausalLM.from_pretrained(folder)
    for parameter in ours.parameters():  # away from the reference, or every reward would be zero
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=torch.manual_seed(0))
    theirs.load_state_dict(ours.state_dict())
    loss = accumulate(loop)

    settings = DPOConfig(
        tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    reference, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    trainer = DPOTrainer(theirs, reference, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    (expected := trainer.compute_loss(theirs, trainer.data_collator(list(trainer.train_dataset)))).backward()

    assert loop.model.padded != packed
    assert abs(expected.item() - math.log(2)) > 0.02
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    gradients = ({name: each.grad for name, each in network.named_parameters()} for network in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_reference_is_computed_once_for_all_recipes(bench, tiny_lm):
    dataset = pairs(bench, preferences(9))
    models = [bench.train(dataset, tiny_lm, max_steps=2, beta=beta) for beta in (0.1, 0.5)]
    assert bench.notes.count("Running the base model") == bench.notes.count("Using the stored reference") == 2
    assert [history(model)["steps"][0]["loss"] for model in models] == pytest.approx([math.log(2)] * 2, abs=1e-5)


@pytest.mark.sharded
@pytest.mark.parametrize(("strategy", "rank"), [("fsdp", 0), pytest.param("zero3", 4, marks=pytest.mark.deepspeed)])
def test_a_sharded_run_resumes_although_its_reference_is_gone(bench, tiny_lm, strategy, rank):
    dataset, recipe = pairs(bench, preferences(9)), {"max_steps": 12, "batch_size": 4, "lora_rank": rank}
    job = bench.train_job(dataset, tiny_lm, ranks=2, strategy=strategy, checkpoint_steps=2, **recipe)
    with pytest.raises(FinetuneError):
        run_engine(job, signal_ranks_at(3, signal.SIGKILL, saved=2))
    bench.store.backend.delete("keys/reference")

    resumed = bench.run(job)

    assert 2 <= resumed.details["training"]["resumed_from_step"] < 12
    assert_same_steps(resumed, history(bench.train(dataset, tiny_lm, **recipe))["steps"])


@pytest.fixture
def values(api, store, tiny_lm, tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_finetune.nodes.local.run_engine", run_here)
    write_rows(tmp_path / "pairs.jsonl", preferences(30))
    return {"data": str(tmp_path / "pairs.jsonl"), "model": str(tiny_lm), "gpus": 0, "precision": "fp32"}


def test_it_follows_an_instruct_run_and_reports_answer_lengths(values, tmp_path):
    write_rows(tmp_path / "facts.jsonl", FACT_ROWS)
    short = {"max_new_tokens": 12, "lr": 1e-2}
    taught = finetune.instruct(**values | short | {"data": str(tmp_path / "facts.jsonl")}, max_steps=30, tag="taught")

    result = finetune.preference(**values | short | {"model": "@taught"}, max_steps=10, beta=0.2, tag="polite")

    own, base = result["metrics"]["validation"], result["baseline"]["validation"]
    assert result["base_model"]["version"] == taught["model"]["id"]
    assert own["reward_accuracy"] == 1
    assert base["reward_accuracy"] == 0.5
    assert base["reward_margin"] == 0
    assert 0 < base["answer_tokens"] < 12 and own["answer_tokens"] <= 12
    scored = rows_of(f"{result['evaluation']['uri']}/predictions", "validation")[0]
    gains = [scored[f"{side}_logp"] - scored[f"reference_{side}_logp"] for side in ("chosen", "rejected")]
    assert scored["reward_margin"] == pytest.approx(0.2 * (gains[0] - gains[1]))
    with pytest.raises(InputError, match="rewards are measured against a model's base"):
        evaluate.model(model=values["model"], data=values["data"], gpus=0)


def test_pairs_that_truncation_makes_equal_are_counted_in_the_plan(values, tmp_path):
    late = {"prompt": "late", "chosen": "a" * 60 + "b", "rejected": "a" * 60 + "c"}
    write_rows(tmp_path / "pairs.jsonl", [*preferences(30), late])
    checks = plan(finetune.preference, values | {"max_length": 64})["checks"]
    (found,) = (each["message"] for each in checks if each["check"] == "equal once cut")
    assert found.startswith("1 of 31 (3.2%) pairs do not differ within 64 tokens, and are left out")


def test_hh_rlhf_trains_as_it_is_published_and_its_irregular_rows_are_counted(bench, tiny_lm, tmp_path):
    def pair(asked, chosen, rejected):
        start = f"\n\nHuman: Hello\n\nAssistant: Hello.\n\nHuman: {asked}\n\nAssistant: "
        return {"chosen": start + chosen, "rejected": start + rejected}

    irregular = [
        pair("Is 9 odd?", "Yes.\n\nAssistant: It is.", "No."),
        pair("Is 8 odd?", "No.\n\nHuman: Sure?\n\nAssistant: Yes.", "It is."),
        pair("Is 7 odd?", "", "No."),
        pair("Is 6 odd?", "No.", "No."),
    ]
    regular = [pair(f"Spell {number}.", f"Gladly: {number}.", "No.") for number in range(100, 200)]
    (folder := tmp_path / "helpful-base").mkdir()
    for name, rows in {"train": regular[:90] + irregular, "test": regular[90:]}.items():
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))

    dataset = bench.dataset(folder, task=None)

    stored = [row for split in dataset.info.splits for row in rows_of(dataset.uri, split)]
    assert sorted(row["label"]["chosen"] for row in stored) == [f"Gladly: {number}." for number in range(100, 200)]
    assert [each["role"] for each in json.loads(stored[0]["prompt"])] == ["user", "assistant", "user"]
    assert read(folder).summary["skipped"] == len(irregular)
    assert bench.store.load(f"models/{bench.train(dataset, tiny_lm, max_steps=1).id}").as_model.task == "preference"


def test_transcripts_from_a_transform_train_despite_an_irregular_one(bench, tiny_lm, tmp_path):
    (tmp_path / "convert.py").write_text(
        "def to_pair(record):\n"
        "    start = f\"\\n\\nHuman: {record['asked']}\\n\\nAssistant: \"\n"
        "    return {'chosen': start + record['ranked'][0], 'rejected': start + record['ranked'][1]}\n"
    )
    triples = [*TRIPLES, ("Is 9 odd?", "Yes.\n\nAssistant: It is.", "No.")]
    rows = [{"asked": prompt, "ranked": answers} for prompt, *answers in triples]

    dataset = bench.of_rows(rows, transform=f"{tmp_path}/convert.py:to_pair")

    assert [row["label"]["chosen"] for row in rows_of(dataset.uri, "train")] == [chosen for _, chosen, _ in TRIPLES]
    assert bench.store.load(f"models/{bench.train(dataset, tiny_lm, max_steps=1).id}").as_model.task == "preference"
