"""Reading a dataset: the same rows and labels, or a refusal that says where."""

import pyarrow as pa
import pytest

from prefect_finetune.data.glue import GLUE
from prefect_finetune.data.tables import RawSplit, write_dataset
from prefect_finetune.errors import InputError
from prefect_finetune.spec.parameters import Sampling
from tests.support.bench import rows_of
from tests.support.samples import write_rows


def labels_after(tmp_path, labels, names=None):
    raw = RawSplit(pa.table({"sentence": ["x"] * len(labels), "label": labels}), names)
    write_dataset({"train": raw}, GLUE["sst2"], Sampling(), tmp_path)
    return [row["label"] for row in rows_of(tmp_path, "train")]


def test_the_sources_label_names_decide(tmp_path):
    assert labels_after(tmp_path, [0, 1, 1]) == [0, 1, 1]
    assert labels_after(tmp_path, [0, 1, 1], ["positive", "negative"]) == [1, 0, 0]
    assert labels_after(tmp_path, ["positive", "negative"]) == [1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a", "label": 0}], 'sst2 needs a "sentence" column, and train has text, label'),
        ([{"sentence": "a", "label": 0}, {"sentence": None, "label": 0}], 'row 2 of train has no "sentence"'),
        ([{"sentence": "a", "label": 0}, {"sentence": "b", "label": 2}], "row 2 of train has the label 2"),
        ([{"sentence": "a", "label": 0}, {"sentence": "b", "label": -1}], "1 rows of train have no label"),
    ],
)
def test_bad_rows_are_refused_with_their_place(bench, tmp_path, rows, message):
    write_rows(tmp_path / "data/train.jsonl", rows)
    with pytest.raises(InputError, match=message):
        bench.dataset(tmp_path / "data", "sst2")


def test_a_broken_file_is_the_users_mistake(bench, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.parquet").write_bytes(b"not parquet")
    with pytest.raises(InputError, match="data: cannot read mrpc from"):
        bench.dataset(tmp_path / "data")


def test_a_missing_folder_is_not_taken_for_a_hub_id(bench):
    with pytest.raises(InputError, match="there is no folder at"):
        bench.dataset("./absent")


def test_a_sample_is_seeded_and_is_not_the_first_rows(bench, data):
    sample = bench.dataset(data, max_train_rows=10, max_eval_rows=100)
    assert {name: split.rows for name, split in sample.info.splits.items()} == {"train": 10, "validation": 7, "test": 3}
    assert [row["idx"] for row in rows_of(sample.uri, "train")] != list(range(10))
    assert bench.dataset(data, max_train_rows=10).id == sample.id
