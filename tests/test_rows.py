"""Rows in equal rows out plus rows reported, for training and for predicting, in every format."""

import csv
import gzip
import json
import random

import pandas as pd
import pyarrow as pa
import pytest

from prefect_finetune.data.pinning import Access
from prefect_finetune.data.tables import read_rows
from prefect_finetune.kinds import kind_of
from prefect_finetune.sources import pin_unlabelled
from prefect_finetune.spec.reading import DataSource
from tests.support.reading import read

ODD = ["(laughs)", "", "---", "Total", "===", "text", "[sighs]", "```", "sum", "# one", "+44 20", "null", "a, b", '"']
FORMATS = {
    "csv": lambda frame, file: frame.to_csv(file, index=False),
    "tsv": lambda frame, file: frame.to_csv(file, index=False, sep="\t"),
    "txt": lambda frame, file: frame.to_csv(file, index=False, sep=";", quoting=csv.QUOTE_ALL, encoding="utf-16"),
    "csv.gz": lambda frame, file: file.write_bytes(gzip.compress(frame.to_csv(index=False).encode())),
    "jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "json": lambda frame, file: frame.to_json(file, orient="split", index=False),
    "parquet": lambda frame, file: frame.to_parquet(file),
    "arrow": lambda frame, file: frame.to_feather(file),
    "xlsx": lambda frame, file: frame.replace("===", "---").to_excel(file, index=False),
}
every_format = pytest.mark.parametrize("suffix", FORMATS)


def random_texts(chance):
    """Odd ones come first and last too, where units and totals stand."""
    return [*chance.choices(ODD, k=chance.randint(1, 8)), "the parcel never came", *chance.choices(ODD[2:], k=2)]


@every_format
@pytest.mark.parametrize("names", [("text", "label"), ("prompt", "completion")])
def test_a_row_is_learned_or_reported(tmp_path, suffix, names):
    for seed in range(25):
        chance = random.Random(seed)
        rows = [(text, chance.choice(["yes", "no", "2", "", "(none)", "---"])) for text in random_texts(chance)]
        rows[-3] = rows[-3][0], "yes"
        FORMATS[suffix](pd.DataFrame(rows, columns=names), file := tmp_path / f"rows.{suffix}")
        summary = read(file, kind="instruct" if "prompt" in names else "classification").summary
        empty = rows.count(("", "")) * (suffix not in ("jsonl", "parquet", "arrow"))  # these hold nothing to lose
        assert summary["rows"] + summary["skipped"] == len(rows) - empty, f"seed {seed}"
        assert summary["rows"] >= sum(bool(text) and label in ("yes", "no") for text, label in rows), f"seed {seed}"


@every_format
@pytest.mark.parametrize("task", ["text", "instruct"])
def test_every_row_to_predict_comes_out_in_order(tmp_path, suffix, task):
    for seed in range(25):
        texts = [text.replace("===", "---") for text in random_texts(random.Random(seed))]
        frame = pd.DataFrame({"text": texts} | ({"note": [""] * len(texts)} if seed % 2 else {}))
        FORMATS[suffix](frame, file := tmp_path / f"rows.{suffix}")
        found, _ = pin_unlabelled(DataSource(data=str(file)), Access(), None, kind_of(task)).read(tmp_path)
        asked = [text for (text,) in read_rows(found.files["test"], found.schema.text_columns)]
        if task == "instruct":
            asked = ["".join(message["content"] for message in json.loads(prompt)) for prompt in asked]
        assert asked == pa.ipc.open_file(found.extras[0]).read_all()["text"].to_pylist() == texts, f"seed {seed}"


def test_a_blank_line_is_an_empty_cell_only_within_a_single_column(tmp_path):
    for content, expected in {
        "text\n(laughs)\n\nTotal\n\n": ["(laughs)", "", "Total"],
        "id,text\n1,a\n\n2,\n": ["a", ""],
    }.items():
        (tmp_path / "rows.csv").write_text(content)
        source = DataSource(data=str(tmp_path / "rows.csv"))
        found, _ = pin_unlabelled(source, Access(), None, kind_of("text")).read(tmp_path)
        assert [text for (text,) in read_rows(found.files["test"], ["text"])] == expected
