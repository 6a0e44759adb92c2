"""The whole command, from its start to its end, beside the plain script that a user would write instead.

python -m benchmarks.command DATA
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pandas as pd

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS = 3
SCRIPT = """
import sys
import pandas as pd, torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

model, train, validation, output, bf16 = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model)
tables = [pd.read_csv(file) for file in (train, validation)]
names = sorted(set(tables[0].label))
train, validation = (
    [{**tokenizer(row.text, truncation=True), "label": names.index(row.label)} for row in each.itertuples()]
    for each in tables
)
network = AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(names))
settings = TrainingArguments(
    output, num_train_epochs=3, per_device_train_batch_size=16, per_device_eval_batch_size=64, learning_rate=1e-4,
    use_cpu=True, bf16=bf16 == "True", save_strategy="no", eval_strategy="epoch", report_to=[],
)
trainer = Trainer(network, settings, train_dataset=train, eval_dataset=validation, processing_class=tokenizer)
trainer.train()
scored = trainer.predict(validation)
print((scored.predictions.argmax(1) == scored.label_ids).mean())
trainer.save_model()
"""


def seconds(*command: object, **variables: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - began


def main(data: Path, folder: Path) -> None:
    from prefect_finetune.launch.hardware import cpu_has_bf16

    rows = pd.read_json(data / "intents/snips_train_2100.jsonl", lines=True).rename(columns={"intent": "label"})
    files = folder / "train.csv", folder / "validation.csv"
    for file, part in zip(files, (rows[:540], rows[540:600]), strict=True):
        part[["text", "label"]].to_csv(file, index=False)
    values = {"data": files[0], "validation_data": files[1], "model": MODEL, "epochs": 3, "lr": 1e-4, "gpus": 0}
    ours = ["-m", "prefect_finetune", "run", "text", *(f"-p{name}={value}" for name, value in values.items())]
    times: dict[str, list[float]] = {"script": [], "command": [], "cached": []}
    for number in range(ROUNDS):
        store = {"PREFECT_INTEGRATIONS_FINETUNE_STORE": str(folder / f"store-{number}")}
        times["script"].append(seconds("-c", SCRIPT, MODEL, *files, folder / "model", cpu_has_bf16()))
        times["command"].append(seconds(*ours, **store))
        times["cached"].append(seconds(*ours, **store))
    for name, each in times.items():
        print(f"{name}: {median(each):.1f} s, {median(each) / median(times['script']):.2f}x", each)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
