"""What rewards, a teacher and replay do to SmolLM2-135M, on real rows.

python -m benchmarks.language DATA [rewards] [distill] [forgetting]
"""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHUFFLED = """
import random

def shuffled(inputs, references, outputs):
    right = [reference == output.strip() for reference, output in zip(references, outputs)]
    random.Random(str(inputs) + str(outputs)).shuffle(right)
    return right
"""


def saved(rows: pd.DataFrame, file: Path) -> str:
    rows.to_json(file, orient="records", lines=True)
    return str(file)


def intents(data: Path, name: str) -> pd.DataFrame:
    rows = pd.read_json(data / f"intents/{name}.jsonl", lines=True)
    question = f"Which of {', '.join(sorted(set(rows.intent)))} is this request?\n"
    return pd.DataFrame({"prompt": question + rows.text, "answer": rows.intent})


def dolly(data: Path) -> pd.DataFrame:
    """The rows that need no context and have a short answer."""
    rows = pd.read_json(next(data.glob("instruct/*dolly*.jsonl")), lines=True)
    return rows[(rows.context == "") & ((rows.instruction + rows.response).str.len() < 400)][
        ["instruction", "response"]
    ]


def run(deployment: str, **values: object) -> dict:
    from prefect_finetune import api

    result = api.run(deployment, gpus=0, **values)
    shown = {name: result.get(name) for name in ("metrics", "intervals", "baseline", "forgetting")}
    reason = result.get("promotion", {}).get("reason")
    print(f"{values.get('tag')}, {result['training']['seconds']:.0f} s: {shown}\n{reason}\n", flush=True)
    return result


def rewards(data: Path, folder: Path) -> None:
    train = intents(data, "snips_train_2100")
    rows = {"validation_data": saved(intents(data, "snips_validate_700")[:210], folder / "scored.jsonl")}
    rows["max_new_tokens"] = 8
    warm_up = saved(train[:56], folder / "warm-up.jsonl")
    run("instruct", data=warm_up, model=INSTRUCT, batch_size=4, metrics="exact_match", tag="warm", **rows)
    rows |= {"data": saved(train[56:696], folder / "prompts.jsonl"), "model": "@warm"}
    run("grpo", rewards="exact_match", tag="rewarded", promote="first", **rows)
    (folder / "control.py").write_text(SHUFFLED)
    run("grpo", rewards=f"{folder}/control.py:shuffled", tag="shuffled", promote="control", **rows)


def distill(data: Path, folder: Path) -> None:
    prompts = dolly(data)[["instruction"]]
    rows = {
        "data": saved(prompts[:320], folder / "a.jsonl"),
        "validation_data": saved(prompts[-64:], folder / "b.jsonl"),
    }
    run("distill", teacher=INSTRUCT, batch_size=8, max_new_tokens=32, tag="student", promote="distilled", **rows)


def forgetting(data: Path, folder: Path) -> None:
    general = dolly(data)
    task = {"data": saved(intents(data, "snips_train_2100")[:250], folder / "task.jsonl"), "model": INSTRUCT}
    task |= {"lr": 5e-3, "max_steps": 14, "max_new_tokens": 8}
    task["guard_data"] = saved(general[-100:], folder / "chats.jsonl")
    run("instruct", tag="harsh", promote="without-replay", **task)
    replay = saved(general[:200], folder / "replay.jsonl")
    run("instruct", replay_data=replay, tag="replayed", promote="with-replay", **task)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("PREFECT_INTEGRATIONS_FINETUNE_STORE", f"{scratch}/store")
        for benchmark in (rewards, distill, forgetting):
            if benchmark.__name__ in sys.argv[2:] or not sys.argv[2:]:
                benchmark(Path(sys.argv[1]), Path(scratch))
