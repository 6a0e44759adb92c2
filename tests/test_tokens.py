"""Entities: their layouts, windows, loss and scores. test_kinds.py has all that kinds share."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import transformers as hf
from seqeval.metrics import classification_report

from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.tokens.engine.rows import _windows
from prefect_finetune.kinds.tokens.metrics import Entities
from prefect_finetune.kinds.tokens.tags import entities_of, parse_tag
from tests.support.bench import assert_same_gradients, rows_of
from tests.support.kinds import tagged_tokens
from tests.support.reading import read

WORDS = [["Ada", "Lovelace", "Bob", "met", "in", "Paris"], ['"', "#", "No", "one", "O"], ["Rome"]]
IOB2 = [["B-PER", "I-PER", "B-PER", "O", "O", "B-LOC"], ["O"] * 5, ["B-LOC"]]
IOB1 = [["I-PER", "I-PER", "B-PER", "O", "O", "I-LOC"], ["O"] * 5, ["I-LOC"]]
BIOES = [["B-PER", "E-PER", "S-PER", "O", "O", "S-LOC"], ["O"] * 5, ["U-LOC"]]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
SPANS = [[(0, 12, "PER"), (13, 16, "PER"), (24, 29, "LOC")], [], [(0, 4, "LOC")]]
TEXTS = list(map(" ".join, WORDS))


def conll(line, tags=IOB2, gap="\n", start=""):
    rows = (zip(*each, strict=True) for each in zip(WORDS, tags, strict=True))
    return start + gap.join("".join(line.format(*pair, n) + "\n" for n, pair in enumerate(row, 1)) for row in rows)


def lines(make, marks=IOB2):
    return "".join(json.dumps(make(words, each)) + "\n" for words, each in zip(WORDS, marks, strict=True))


def as_dicts(words, spans, start="start", end="end"):
    return [{start: a, end: b, "label": label} for a, b, label in spans]


def studio(words, spans):
    values = [{"start": a, "end": b, "text": " ".join(words)[a:b], "labels": [label]} for a, b, label in spans]
    return {"data": {"text": " ".join(words)}, "annotations": [{"result": [{"value": each} for each in values]}]}


def token_rows():
    rows = [
        (f"Sentence: {s}" * (not n), *pair)
        for s in range(3)
        for n, pair in enumerate(zip(WORDS[s], IOB2[s], strict=True))
    ]
    return pd.DataFrame(rows, columns=["Sentence #", "Word", "Tag"]).to_csv(index=False)


FILES = {
    "tabs.conll": conll("{}\t{}"),
    "iob1.txt": conll("{} NN {}", IOB1, start="-DOCSTART- -X- O\n\n"),
    "bioes.tsv": conll("{}\t{}\r", BIOES, gap="\t\r\n\r\n", start="Token\tTag\r\n"),
    "tag first.bio": conll("{1}\t{0}"),
    "numbered.conllu": conll("{2}\t{0}\t_\t{1}", gap="\n# sent_id = 2\n", start="# From the archive\n"),
    "lower case.txt": conll("{} {}", [[tag[0].lower() + tag[1:] for tag in row] for row in IOB2]),
    "kaggle.csv": token_rows(),
    "names.jsonl": lines(lambda words, tags: {"Tokens": words, "NER_tags": tags}),
    "spaced.jsonl": lines(lambda words, tags: {"text": " ".join(words), "labels": " ".join(tags)}),
    "pandas.csv": pd.DataFrame({"tokens": WORDS, "tags": IOB2}).to_csv(),
    "doccano.jsonl": lines(lambda words, spans: {"id": 1, "text": " ".join(words), "label": spans}, SPANS),
    "doccano with relations.jsonl": lines(
        lambda words, spans: {
            "text": " ".join(words),
            "entities": as_dicts(words, spans, "start_offset", "end_offset"),
        },
        SPANS,
    ),
    "prodigy.jsonl": lines(
        lambda w, s: {"text": " ".join(w), "tokens": [{"text": each} for each in w], "spans": as_dicts(w, s)}, SPANS
    ),
    "label studio.json": json.dumps([*map(studio, WORDS, SPANS), {"data": {"text": "To do"}, "annotations": []}]),
}


def entities(found):
    return [(text, [tuple(span.values()) for span in spans]) for text, spans in found.rows]


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_entities(reads, name):
    found = reads(FILES[name], name)
    assert found.summary["kind"] == "tokens"
    assert found.summary["labels"] == {"LOC": 2, "PER": 2}
    assert entities(found) == list(zip(TEXTS, SPANS, strict=True))


def test_numbered_tags_take_their_names_from_the_file_or_the_user(reads, tmp_path):
    from datasets import ClassLabel, Dataset, List

    numbered = {"tokens": WORDS, "ner_tags": [list(map(NAMES.index, row)) for row in IOB2]}
    Dataset.from_dict(numbered).cast_column("ner_tags", List(ClassLabel(names=NAMES))).to_parquet(
        tmp_path / "a.parquet"
    )
    text = pd.DataFrame(numbered).to_json(orient="records", lines=True)
    for found in (read(tmp_path / "a.parquet"), reads(text, "b.jsonl", tag_names=",".join(NAMES))):
        assert entities(found) == list(zip(TEXTS, SPANS, strict=True))
    with pytest.raises(InputError, match=r"row 1: the tag 1 is a number without a name\. Set tag_names"):
        reads(text, "b.jsonl")


def test_offsets_that_a_browser_counted_and_spans_that_overlap(reads):
    rows = [
        {"text": "\U0001f600 Ada ", "label": [{"start": 3, "end": 7, "text": "Ada ", "labels": ["PER"]}]},
        {"text": "Bank of Rome", "label": [[0, 12, "ORG"], [8, 12, "LOC"]]},
    ]
    found = reads(json.dumps(rows), "rows.json")
    assert entities(found) == [("\U0001f600 Ada ", [(2, 5, "PER")])]
    assert "Skipped 1 row (has overlapping entities" in found.remarks


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", conll("{}\t{}").replace("met\tO", "met"), "row 4: it has 1 columns and the other lines have 2"),
        ("a.conll", conll("{} {}").replace("Rome B-LOC", "Rome LOC"), 'row 14: "LOC" is no tag like the others'),
        ("a.conll", conll("{} O"), "no entity is marked"),
        ("a.jsonl", FILES["names.jsonl"].replace('"No", ', ""), "row 2: it has 4 tokens and 5 tags"),
        ("a.jsonl", FILES["doccano.jsonl"].replace("[0, 4,", "[0, 5,"), "row 3: the span from 0 to 5 is .* outside"),
        ("a.jsonl", FILES["doccano.jsonl"].replace('4, "LOC"', "4"), "row 3: .* is no span with one label"),
        (
            "a.json",
            FILES["label studio.json"].replace('"start": 24', '"start": 25'),
            'row 1: .*"Paris" points at "aris"',
        ),
        ("a.csv", "title,price\nA fine thing,1\nAnother one,2\n", "no layout of entities.* Set text_columns"),
    ],
)
def test_a_wrong_file_gets_its_line_and_a_remedy(reads, name, content, message):
    with pytest.raises(InputError, match=message):
        reads(content, name, kind="tokens")


@pytest.mark.parametrize(
    ("name", "rows", "count"), [("wnut17_train.conll", 3394, 1975), ("fashion_spans_dev_150.jsonl", 150, 71)]
)
def test_the_real_files(real_data, name, rows, count):
    summary = read(real_data / "tokens" / name).summary
    assert summary["kind"] == "tokens"
    assert summary["rows"] == rows
    assert sum(summary["labels"].values()) == count


@pytest.mark.parametrize("places", ["BI", "BIES"])
def test_the_scores_are_seqevals_for_any_tags(places):
    chance, names = random.Random(0), ["O", "O", *(f"{place}-{kind}" for place in places for kind in ("a", "b-c"))]
    truth = [chance.choices(names, k=chance.randint(1, 9)) for _ in range(200)]
    guess = [[chance.choice([tag, tag, *chance.sample(names, 1)]) for tag in row] for row in truth]

    def spans(row):
        found = entities_of([parse_tag(tag, True) for tag in row], [(n, n + 1) for n in range(len(row))])
        return [dict(zip(("start", "end", "label"), each, strict=True)) for each in found]

    own = Entities.of(list(range(200)), [""] * 200, list(map(spans, truth)), list(map(spans, guess)))

    expected = classification_report(truth, guess, output_dict=True)
    for label, figures in (own.by_type() | {"micro avg": own.figures()}).items():
        found = [figures[name] for name in ("precision", "recall", "f1")]
        assert found == pytest.approx([expected[label][name] for name in ("precision", "recall", "f1-score")])


@pytest.mark.parametrize("packed", [True, False])
def test_the_loss_and_gradients_are_trainers(bench, tiny_model, tmp_path, packed):
    rows = [
        {"tokens": [f"{word}s" if word.lower() == "red" else word for word in row["tokens"]], "tags": row["ner_tags"]}
        for row in tagged_tokens(9)
    ]
    loop, loss = bench.first_step(bench.of_rows(rows), tiny_model, packed, tokens=40)

    theirs = hf.AutoModelForTokenClassification.from_config(
        ours := loop.model.network.config, attn_implementation="eager"
    )
    theirs.load_state_dict(loop.model.network.state_dict())
    tokenizer, batch = hf.AutoTokenizer.from_pretrained(tiny_model), []
    for row in rows:
        words = (encoded := tokenizer(row["tokens"], is_split_into_words=True)).word_ids()
        firsts = zip([None, *words], words, strict=False)
        batch.append(
            {**encoded, "labels": [-100 if n in (None, old) else ours.label2id[row["tags"][n]] for old, n in firsts]}
        )
    trainer = hf.Trainer(theirs, hf.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
    expected = trainer.compute_loss(theirs, hf.DataCollatorForTokenClassification(tokenizer)(batch))

    assert loop.model.padded != packed
    assert_same_gradients(loop.model.network, loss, theirs, expected)


def test_each_token_is_tagged_in_exactly_one_window():
    for room, length in ((room, length) for room in range(1, 20) for length in range(1, 50)):
        windows = list(_windows(np.tile(np.arange(1, length + 1), (2, 1)), room))
        assert max(each.shape[1] for each in windows) <= room
        assert [n for each in windows for n in each[1] if n] == list(range(1, length + 1))


def test_a_long_document_loses_no_entity_and_gets_spans_of_its_own_text(bench, tiny_model):
    model = bench.train(dataset := bench.of_rows(tagged_tokens(80)), tiny_model, max_steps=60, lr=5e-3, max_length=12)
    text = "\n  " + "the old  cat sat on RED\nblue mat " * 30

    long, empty = bench.predict([{"text": text}, {"text": ""}], model)

    assert [(each["text"], each["label"]) for each in long["prediction"]] == [("RED\nblue", "red")] * 30
    assert {text[each["start"] : each["end"]] for each in long["prediction"]} == {"RED\nblue"}
    assert empty["prediction"] is None
    scored = bench.evaluate(dataset, model)
    assert scored.details["metrics"]["validation"]["f1"] == scored.details["baseline"]["validation"]["f1"] == 1
    assert rows_of(f"{scored.uri}/predictions", "validation")[0]["prediction"][0]["confidence"] > 0.5

    wrong = bench.evaluate(bench.of_rows([{"text": t, "label": [[0, 3, "red"]]} for t in ("red", "cat")]), model)
    evaluation = bench.store.load(f"evaluations/{wrong.id}")
    (mistakes,) = kind_of("tokens").placed_sections(
        bench.store, evaluation, lambda split, rows: [{"file": f"{split}.csv", "line": row + 2} for row in rows]
    )
    assert "validation.csv, line 3" in mistakes.data

    bench.train(dataset, model, max_steps=1)
    assert "Keeping the model's head" in bench.notes
    other = bench.of_rows([{"text": "red cat", "label": [[0, 3, "warm"]]}])
    with pytest.raises(InputError, match="Set model_labels"):
        bench.evaluate(other, model)
    renamed = bench.evaluate(other, model, model_labels="O B-x I-x B-WARM I-WARM")
    assert renamed.details["metrics"]["validation"]["f1"] == 1


def test_an_entity_within_a_word_is_announced(bench, tiny_model):
    dataset = bench.of_rows(
        [
            {"text": "a redcat, blue2", "label": [[2, 5, "colour"], [7, 8, "colour"]]},
            {"text": "(red)", "label": [[1, 4, "colour"]]},
        ]
    )
    assert bench.check(dataset, tiny_model).concerns["entity edges"].startswith("4 of 6 entities")
