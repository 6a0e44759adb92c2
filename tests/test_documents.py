"""Plain text: folders of documents, and the windows that hold them."""

import random
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from prefect_finetune.data.pinning import documents_among
from tests.support.bench import rows_of
from tests.support.language import END
from tests.support.samples import FILLERS


def documents(count, seed=0):
    chance = random.Random(seed)
    words = [f"{word}{letter}" for word in FILLERS for letter in "abcdefgh"]
    return [" ".join(chance.choices(words, k=chance.randint(1, 60))) for _ in range(count)]


def folder_of(folder, texts):
    for number, text in enumerate(texts):
        file = folder / ["a", "a/b c", "."][number % 3] / f"{text.split()[0]} {number}{['.md', '.TXT'][number % 2]}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return folder


def test_every_token_of_a_document_is_learned_once(bench, tiny_lm):
    texts = documents(7)
    dataset = bench.conversations([{"text": text} for text in texts])

    loop, _ = bench.first_step(dataset, tiny_lm, max_length=32)

    rows = loop.train
    tokenizer = AutoTokenizer.from_pretrained(tiny_lm)
    sources = rows.sources(np.arange(len(rows)))
    assert rows.lengths.max() <= 32
    for number, text in enumerate(texts):
        learned = [rows.row(each)[rows.row(each, "answers") > 0] for each in np.flatnonzero(sources == number)]
        assert np.concatenate(learned).tolist() == tokenizer(text + END)["input_ids"][1:]
    workload = bench.check(dataset, tiny_lm, max_length=32)
    assert workload.rows(dataset.info, "train") == len(rows) > 20
    assert not any(workload.cut.values())


def test_documents_are_held_out_set_aside_and_scored_whole(bench, tiny_lm, tmp_path):
    texts = documents(30)
    dataset = bench.dataset(folder_of(tmp_path / "notes", texts), task=None)
    held_out = rows_of(dataset.uri, "validation")
    assert dataset.info.rows == 30
    assert dataset.info.metrics == ["loss", "perplexity"]

    loop, _ = bench.first_step(dataset, tiny_lm, max_length=32, keep="best")
    scores = bench.evaluate(dataset, tiny_lm, max_length=32)

    assert len(loop.set_aside)
    assert not set(loop.train.sources(loop.set_aside)) & set(loop.train.sources(loop.schedule.rows))
    scored = rows_of(scores.uri, "predictions/validation")
    wanted = [len(text) for row in held_out for text in texts if f'"{text}"' in row["prompt"]]
    assert [row["tokens"] for row in scored] == [row["bytes"] for row in scored] == wanted


def test_a_folder_saved_on_windows_gives_the_same_dataset_and_an_edit_another(bench, tmp_path):
    texts = [f"Café {text}\n\nThe end\n" for text in documents(6)]
    first = bench.dataset(folder_of(tmp_path / "one", texts), task=None)
    files = [file for file in folder_of(tmp_path / "two", texts).rglob("*") if file.is_file()]
    for file in files:
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    Path(tmp_path / "two/.hidden.md").write_text("no document")

    assert bench.dataset(tmp_path / "two", task=None).id == first.id
    files[0].write_text("Another text")
    assert bench.dataset(tmp_path / "two", task=None).id != first.id


@pytest.mark.parametrize(
    ("names", "is_meant", "found"),
    [
        (["README.md", "train.csv", "test.csv"], True, {}),
        (["train.txt", "valid.txt"], True, {}),
        (["train/a.txt", "dev/b.txt"], False, {}),
        (["part-1.txt", "part-2.txt"], False, {}),
        (["doc1.txt", "doc2.txt"], True, {"train": ["doc1.txt", "doc2.txt"]}),
        (
            ["README.md", "a.md", "how to train.md", "logo.png"],
            False,
            {"train": ["README.md", "a.md", "how to train.md"]},
        ),
        (["docs/testing.md", "docs/use.md"], False, {"train": ["docs/testing.md", "docs/use.md"]}),
        (["Train/a.txt", "dev/b.txt"], True, {"train": ["Train/a.txt"], "validation": ["dev/b.txt"]}),
    ],
)
def test_which_folders_hold_documents(names, is_meant, found):
    assert documents_among(names, is_meant) == found
