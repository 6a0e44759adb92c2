"""How reading, checking and tokenising grow with the number of rows.

    python benchmarks/reading.py [ROWS ...]

Each stage runs in a process of its own, as in a real run, so that its peak memory is its own.
"""

import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

MODEL = "google/bert_uncased_L-2_H-128_A-2"


def write_file(path: Path, rows: int) -> None:
    from prefect_finetune import data

    sample = Path(data.__file__).with_name("tickets_train.jsonl").read_text().splitlines()
    tickets, chance = [json.loads(line) for line in sample], random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for number in range(rows):
            first, second = chance.choices(tickets, k=2)
            writer.writerow([number, f"{first['text']} {second['text']} Order {number}.", first["label"]])


def read(folder: Path) -> Callable[[], object]:
    from prefect_finetune.data.pinning import Access
    from prefect_finetune.data.writing import write_dataset
    from prefect_finetune.kinds import kind_of
    from prefect_finetune.sources import pin_data
    from prefect_finetune.spec.parameters import Sampling
    from prefect_finetune.spec.reading import DataSource

    pinned = pin_data(DataSource(data=str(folder / "rows.csv")), Access())
    return lambda: write_dataset(*pinned.read(folder), kind_of("text"), Sampling(), folder, trained=())


def tokenise(folder: Path) -> Callable[[], object]:
    from transformers import AutoTokenizer

    from prefect_finetune.engine import texts
    from prefect_finetune.spec.references import DATASET_FILE, DatasetInfo

    info = DatasetInfo.model_validate_json((folder / DATASET_FILE).read_bytes())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return lambda: [
        texts.tokenise(folder / f"{s}.parquet", info.text_columns, tokenizer, 128, folder) for s in info.splits
    ]


STAGES = {"read": read, "tokenise": tokenise}


def measure(stage: str, folder: Path) -> None:
    work = STAGES[stage](folder)  # imports are not timed
    started = time.perf_counter()
    work()
    print(json.dumps([time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def main(sizes: list[int]) -> None:
    first: dict[str, list[float]] = {}
    print(f"{'stage':<10}{'rows':>11}{'seconds':>9}{'ratio':>7}{'peak MiB':>10}{'ratio':>7}")
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_file(Path(folder, "rows.csv"), rows)
            for stage in STAGES:
                seconds, mib = json.loads(subprocess.check_output([sys.executable, __file__, stage, folder]))
                base = first.setdefault(stage, [seconds, mib])
                print(
                    f"{stage:<10}{rows:>11,}{seconds:>9.1f}{seconds / base[0]:>7.1f}{mib:>10.0f}{mib / base[1]:>7.2f}"
                )


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1] in STAGES:
        measure(sys.argv[1], Path(sys.argv[2]))
    else:
        main(list(map(int, sys.argv[1:])) or [100_000, 1_000_000])
