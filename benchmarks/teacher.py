"""A student beside the zero-shot teacher that labelled its rows, on people's labels.

python -m benchmarks.teacher DATA
"""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

UNLABELLED = 420
LABELLED = 210


def main(data: Path, folder: Path) -> None:
    os.environ["PREFECT_INTEGRATIONS_FINETUNE_STORE"] = str(folder / "store")
    from prefect_finetune import api

    files = (data / f"intents/{name}.jsonl" for name in ("snips_train_2100", "snips_validate_700"))
    train, scored = (pd.read_json(file, lines=True)[["text", "intent"]] for file in files)
    pd.concat([train[:UNLABELLED].assign(intent=""), scored[:LABELLED]]).to_csv(folder / "rows.csv", index=False)
    values = {"data": str(folder / "rows.csv"), "teacher": "facebook/bart-large-mnli", "tag": "rows", "gpus": 0}
    print("the teacher:", api.run("label", **values)["labelling"], flush=True)
    print("asked by a second run:", api.run("label", **values)["labelling"]["asked"], flush=True)
    student = api.run("auto", data="@rows", gpus=0, max_duration="10m")
    print("the student:", student["base_model"]["name"], student["metrics"], student["teacher"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
