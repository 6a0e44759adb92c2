"""Labels, folders of splits, and the checks of a dataset."""

import json

import boto3
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from prefect_finetune.data.audit import audit
from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.classify.checks import data_findings
from tests.support.bench import rows_of
from tests.support.reading import read
from tests.support.samples import write_rows


def column(labels, name="label"):
    return pd.DataFrame({"text": [f"row {index}" for index in range(len(labels))], name: labels}).to_csv(index=False)


@pytest.mark.parametrize(
    ("cells", "kind", "labels"),
    [
        (["1", "1.0", "2", "10"], "multiclass", ["1", "1", "2", "10"]),
        (["-1", "1"], "binary", ["-1", "1"]),
        (["007", "07", "7"], "multiclass", ["007", "07", "7"]),
        (["Spam", "Spam", " spam ", "ham"], "binary", ["Spam", "Spam", "Spam", "ham"]),
        (["2.5", "4.8", "3"], "regression", [2.5, 4.8, 3.0]),
        (["2,5", "4,75", "1.234,5"], "regression", [2.5, 4.75, 1234.5]),
        (["1,234.5", "1e3", "2,000"], "regression", [1234.5, 1000.0, 2000.0]),
        (["a|b", "b", "a | c", "c"], "multilabel", [["a", "b"], ["b"], ["a", "c"], ["c"]]),
        (["['a', 'b']", '["b"]', "[]"], "multilabel", [["a", "b"], ["b"], []]),
        (["['a b' 'c']", "['c'\n 'd']"], "multilabel", [["a b", "c"], ["c", "d"]]),
        (["[0 1 1]", "[1. 0. 0.]"], "multilabel", [["1", "2"], ["0"]]),
        (["a", "b", "c", '["a", "b"]'], "multilabel", [["a"], ["b"], ["c"], ["a", "b"]]),
        (["[bug]", "(0, 5]"], "binary", ["[bug]", "(0, 5]"]),
        (["[0, 1, 1]", "[1, 0, 0]"], "multilabel", [["1", "2"], ["0"]]),
        (["1,2,3", "1", "2,3", "3"], "multilabel", [["1", "2", "3"], ["1"], ["2", "3"], ["3"]]),
        (["Health, Beauty", "Toys", "Toys"], "binary", ["Health, Beauty", "Toys", "Toys"]),
    ],
)
def test_what_labels_mean(reads, cells, kind, labels):
    found = reads(column(cells))
    assert found.summary["kind"] == kind
    assert [label for _, label in found.rows] == labels


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        *((cell, "looks like soft labels") for cell in ("[0.9, 0.1]", "[0.9 0.1]", "[2.5, 3.5]")),
        *(
            (cell, "is no label")
            for cell in ("[{[1]}]", '{"a": 1}', "[['a']]", "('a', 'b')", "{a,b}", "[a, b]", "['a'")
        ),
    ],
)
def test_a_label_of_an_unknown_shape_is_refused(reads, cell, problem):
    with pytest.raises(InputError, match=f"row 2: .* {problem}"):
        reads(column([cell, cell, "x"]))


def test_minus_one_among_named_classes_is_no_label(reads, tmp_path):
    (tmp_path / "test.csv").write_text(column(["a", "-1"]))
    reads(column(["a", "-1", "b"]), "train.csv")
    found = read(tmp_path)
    assert [[label for _, label in rows] for rows in found.splits.values()] == [["a", "b"], ["a", None]]
    assert found.summary["skipped"] == 1
    assert "1 row had no label" in found.remarks
    assert "-1 is taken for a class" in reads(column(["0", "1", "2", "-1"])).remarks


def test_codes_are_not_read_as_numbers(reads):
    codes = ["250.00", "250.0", "428.0", "401.9"]
    assert sorted(reads(column(codes), kind="classification").summary["labels"]) == sorted(codes)
    assert list(reads(column(["1", "1.0", "2"])).summary["labels"]) == ["1", "2"]
    with pytest.raises(InputError, match="could be a number or a code"):
        reads(column(codes))


def test_tagged_tokens_are_no_multi_label_task(bench):
    write_rows(
        file := bench.scratch() / "a.jsonl", [{"tokens": ["to", "Rome", "now"], "labels": ["O", "B-X", "O"]}] * 3
    )
    assert read(file).summary["kind"] == "tokens"
    assert read(file, text_columns="tokens").summary["kind"] == "tokens"
    with pytest.raises(InputError, match=r"has a tag for each token\. Use finetune/tokens"):
        read(file, kind="multilabel", text_columns="tokens")


def test_columns_that_no_model_reads_are_named(reads):
    found = reads("id,text,label,note\n1,a,x,\n2,b,y,seen\n")
    assert found.summary["unused_columns"] == ["id", "note"]
    assert '2 columns: "id", "note"' in found.remarks


def test_merged_labels_get_a_warning(reads):
    assert (
        '"Spam", "spam" differ only in case or spaces, and are merged' in reads(column(["Spam", "spam", "x"])).remarks
    )


def test_numbered_classes_sort_as_numbers_and_may_be_many(reads):
    assert list(reads(column([str(index % 77) for index in range(400)])).summary["labels"]) == list(map(str, range(77)))


def test_a_list_of_named_numbers(tmp_path):
    features = {"labels": {"feature": {"names": ["joy", "fear", "anger"], "_type": "ClassLabel"}, "_type": "List"}}
    table = pa.table({"text": ["a", "b"], "labels": [[0, 1], [1, 0]]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet").summary["labels"] == {"joy": 2, "fear": 2, "anger": 0}


def test_several_columns_of_marks(reads):
    found = reads("text,rude,spam\na,1,0\nb,1,1\nc,0,0\n", label_column="rude,spam")
    assert found.rows == [("a", ["rude"]), ("b", ["rude", "spam"]), ("c", [])]


def parquet_with_names(path, labels, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"sentence": ["x"] * len(labels), "label": labels})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)
    return path


def test_the_sources_label_names_decide(tmp_path):
    file = parquet_with_names(tmp_path / "a.parquet", [0, 1, 1], ["positive", "negative"])
    for task in (None, "sst2"):
        assert [label for _, label in read(file, task=task).rows] == ["positive", "negative", "negative"]
    assert list(read(file, task="sst2").summary["labels"]) == ["negative", "positive"]


def test_two_sources_that_number_their_classes_differently_agree_by_name(tmp_path):
    train = parquet_with_names(tmp_path / "a.parquet", [0, 1], ["good", "bad"])
    other = parquet_with_names(tmp_path / "b.parquet", [0, 1, -1], ["bad", "good"])
    (tmp_path / "c.csv").write_text("sentence,label\nx,1\nx,Good\n")
    assert read(train, validation_data=str(other)).splits["validation"] == [("x", "bad"), ("x", "good"), ("x", None)]
    assert read(train, validation_data=str(tmp_path / "c.csv")).splits["validation"] == [("x", "bad"), ("x", "good")]


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("mrpc", [{"text": "a", "label": 0}], "mrpc needs sentence1 and sentence2, and it has text, label"),
        ("sst2", [{"sentence": "a", "label": 0}, {"sentence": None, "label": 0}], "row 2: it has no text"),
        ("sst2", [{"sentence": "a", "label": 0}, {"sentence": "b", "label": 2}], 'row 2: it has the label "2"'),
        ("sst2", [{"sentence": "a", "label": 0}, {"sentence": "b", "label": -1}], "row 2: it has no label"),
    ],
)
def test_a_glue_tasks_bad_rows_are_refused_with_their_place(bench, tmp_path, task, rows, message):
    write_rows(tmp_path / "data/train.jsonl", rows)
    with pytest.raises(InputError, match=message):
        bench.dataset(tmp_path / "data", task)


@pytest.mark.parametrize("name", ["./absent", "absent.csv"])
def test_a_missing_path_is_not_taken_for_a_hub_id(bench, name):
    with pytest.raises(InputError, match="there is no file or folder at"):
        bench.dataset(name)


def test_a_sample_is_seeded_and_is_not_the_first_rows(bench, data):
    sample = bench.dataset(data, max_train_rows=10, max_eval_rows=100)
    assert {name: split.rows for name, split in sample.info.splits.items()} == {"train": 10, "validation": 7, "test": 3}
    assert [row["idx"] for row in rows_of(sample.uri, "train")] != list(range(10))
    assert bench.dataset(data, max_train_rows=10).id == sample.id


FOLDER = {
    "train-0.csv": "text,label\na,x\n",
    "train-1.csv": "Label;Text\ny;b\n",
    "dev.jsonl": '{"text": "c", "label": "X"}\n{"text": "d"}\n',
    "test.tsv": "text\tlabel\ne\t-1\n",
    "train_old.csv": "text,label\nold,z\n",
    "README.txt": "Hello",
}
SPLITS = {"train": [("a", "x"), ("b", "y")], "validation": [("c", "x"), ("d", None)], "test": [("e", None)]}


def test_a_folder_of_splits(tmp_path):
    for name, content in FOLDER.items():
        (tmp_path / name).write_text(content)
    found = read(tmp_path)
    assert {
        split: [(t, label and label.lower()) for t, label in rows] for split, rows in found.splits.items()
    } == SPLITS
    assert '"train_old.csv"' in found.remarks
    assert "1 row had no label" in found.remarks
    with pytest.raises(InputError, match="validation_fraction: no rows are held out"):
        read(tmp_path, validation_fraction=0.2)


def test_files_in_s3(s3_store):
    prefix = s3_store.removeprefix("s3://tests/")
    for name, content in FOLDER.items():
        boto3.client("s3").put_object(Bucket="tests", Key=f"{prefix}/{name}", Body=content.encode())
    assert read(s3_store).summary["splits"] == {"train": 2, "validation": 2, "test": 1}
    found = read(f"{s3_store}/train_old.csv", validation_data=f"{s3_store}/train-0.csv")
    assert found.splits == {"train": [("old", "z")], "validation": [("a", "x")]}
    with pytest.raises(InputError, match="there is nothing at"):
        read(f"{s3_store}/train")


def test_real_folders(real_glue):
    raw = real_glue.parent / "raw"
    assert read(raw / "MRPC", task="mrpc").summary["splits"] == {"train": 3668, "validation": 408, "test": 1725}
    assert read(raw / "CoLA").summary["splits"] == {"train": 8551, "validation": 1043, "test": 1063}


def findings(bench, train, validation):
    folder = bench.scratch()
    for name, rows in {"train": train, "validation": validation}.items():
        write_rows(folder / f"{name}.jsonl", ({"text": text, "label": label} for text, label in rows))
    dataset = bench.dataset(folder, None)
    found = data_findings(audit(folder.parent / dataset.uri, dataset.info, kind_of("text").classes_of), dataset.info)
    return [(each.check, each.status, each.message) for each in found if each.status != "ok"]


def test_the_checks_count_what_is_there(bench):
    train = [(f"text {index}", "big") for index in range(20)] + [("TEXT 0", "big"), ("text 1", "small")]
    assert findings(bench, train, [("text  2", "big"), ("new", "big"), ("newer", "unseen")]) == [
        (
            "class balance",
            "warning",
            'Training rows per class run from 1 ("small") to 21 ("big"). '
            "If the model overlooks the rare ones, set class_weights.",
        ),
        ("missing classes", "warning", 'train has no row of "unseen", which cannot be learned.'),
        ("missing classes", "warning", 'validation has no row of "small", which is not scored there.'),
        ("duplicates", "warning", "2 of 22 (9.1%) training rows repeat an earlier text."),
        ("conflicting labels", "warning", "1 training text occurs with different labels."),
    ]
    assert findings(bench, [("a", "x"), ("b", "y")], [("c", "x"), ("d", "y")]) == []


def test_what_would_waste_the_run_fails(bench):
    def failed(*splits):
        return [message for _, status, message in findings(bench, *splits) if status == "failed"]

    assert "nothing to learn" in failed([("a", "x"), ("b", "x")], [("c", "x"), ("d", "y")])[0]
    assert "are not those of train" in failed([("a", "pos"), ("b", "neg")], [("c", "1"), ("d", "0")])[0]


def test_a_cards_class_names_apply_to_its_files(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\na,0\nb,1\n")
    features = [{"name": "text", "dtype": "string"}]
    features += [{"name": "label", "dtype": {"class_label": {"names": {"0": "ok", "1": "late"}}}}]
    card = {"dataset_info": {"features": features}, "configs": [{"config_name": "default", "data_files": "rows.csv"}]}
    (tmp_path / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    assert read(tmp_path).rows == [("a", "ok"), ("b", "late")]
