"""A layout is read on evidence and as it is meant, or is refused with advice that works."""

import csv
import io
import json
import time

import boto3
import pandas as pd
import pyarrow as pa
import pytest
import sacrebleu

from prefect_finetune.data.pinning import Access
from prefect_finetune.data.tables import read_rows
from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of, training_forms
from prefect_finetune.kinds.seq2seq.metrics import outcomes_of
from prefect_finetune.kinds.sweeps import SweepForm
from prefect_finetune.scores.outcomes import Outputs
from prefect_finetune.sources import pin_data, pin_unlabelled
from prefect_finetune.spec.forms import AutoParameters, DownloadParameters, EvaluateParameters, PredictParameters
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import INPUT_FILE
from tests.support.reading import read

CITIES = ["Bergen", "Quito", "Ghent", "Osaka"]
THINGS = ["stove", "bench", "shelf", "clock", "piano"]
SENTENCES = [["A", "red", "van", "left", "Cape", "Town"], ["Quito", "has", "it"], ["Off", "to", "Ghent", "now"]]
TAGS = [["O", "B-CAR", "I-CAR", "O", "B-CITY", "I-CITY"], ["B-CITY", "O", "O"], ["O", "O", "B-CITY", "O"]]
MARKED = [["red van", "Cape Town"], ["Quito"], ["Ghent"]]
SEARCHES = [(f"mend a {thing}", f"Take the {thing} to a shop.", f"Nobody sells a {thing}.") for thing in THINGS]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def sheet(*rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def marked(found):
    return [[text[span["start"] : span["end"]] for span in spans] for text, spans in found.rows]


def span_of(city, counted):
    return [counted.index(city), counted.index(city) + len(city), "CITY"]


@pytest.fixture
def function(tmp_path):
    """Saves the body of a transform, and returns the parameter's value."""

    def function(body, name="convert.py"):
        (tmp_path / name).write_text(f"def convert(record):\n    {body}\n")
        return f"{tmp_path / name}:convert"

    return function


# Texts and offsets


@pytest.mark.parametrize("start", ["Hi,\r\n\r\nwe are in", "   We are in", "Hi,\rwe are in"])
@pytest.mark.parametrize("as_studio", [False, True])
def test_offsets_count_the_cells_own_characters(reads, start, as_studio):
    texts = [f"{start} {city} today" for city in CITIES]
    spans = [span_of(city, text) for city, text in zip(CITIES, texts, strict=True)]
    if as_studio:
        spans = [{"start": a, "end": b, "text": texts[n][a:b], "labels": [c]} for n, (a, b, c) in enumerate(spans)]
    rows = [(n, text, json.dumps([spans[n]])) for n, text in enumerate(texts)]
    found = reads(sheet(("id", "text", "label"), *rows))
    assert [text for text, _ in found.rows] == texts
    assert marked(found) == [[city] for city in CITIES]


def test_a_tagger_predicts_from_the_users_own_text(tmp_path):
    texts = ["Hi,\r\n\r\nwe are in Bergen", "    Off   to Quito", "#N/A"]
    (tmp_path / "a.csv").write_bytes(sheet(("id", "text"), *enumerate(texts)).encode())
    rows, _ = pin_unlabelled(DataSource(data=str(tmp_path / "a.csv")), Access(), None, kind_of("tokens")).read(tmp_path)
    assert [text for text, *_ in read_rows(rows.files["test"])] == texts
    assert pa.ipc.open_file(tmp_path / INPUT_FILE).read_all()["text"].to_pylist() == texts


@pytest.mark.parametrize(
    ("start", "counted", "said"),
    [
        ("\U0001f69a\U0001f69a To", "1234 To", "in UTF-16"),
        ("Hi,\r\n\r\nto", "Hi,\n\nto", "one character for a Windows line end"),
        ("\U0001f69a\r\n\r\n\r\n\U0001f69a To", "12\n\n\n34 To", "in UTF-16, with one character"),
    ],
)
def test_offsets_that_a_browser_counted_are_found_by_the_words(reads, start, counted, said):
    rows = [{"text": f"{start} {city} today", "label": [span_of(city, f"{counted} {city}")]} for city in CITIES]
    found = reads(jsonl(rows), "a.jsonl")
    assert marked(found) == [[city] for city in CITIES]
    assert said in found.remarks


def test_offsets_may_be_written_with_a_point(reads):
    rows = [{"text": f"To {city} today", "label": [[3.0, 3.0 + len(city), "CITY"]]} for city in CITIES]
    assert marked(reads(jsonl(rows), "a.jsonl")) == [[city] for city in CITIES]


def test_spans_that_cut_through_words_are_refused(reads, function):
    rows = [{"text": f"To {city} today", "label": [[3, 2 + len(city), "CITY"]]} for city in CITIES]
    with pytest.raises(InputError, match=r'4 of its 4 spans cut through words, as "Berge" .* transform='):
        reads(jsonl(rows), "a.jsonl")
    mend = function("return record | {'label': [[a, b + 1, c] for a, b, c in record['label']]}")
    assert marked(reads(jsonl(rows), "a.jsonl", transform=mend)) == [[city] for city in CITIES]
    for row in rows:
        row["label"] = [{"start": 3, "end": 5, "label": "PART", "text": row["text"][3:5]}]
    assert marked(reads(jsonl(rows), "a.jsonl")) == [[city[:2]] for city in CITIES]


# Tagged tokens


def conll(line, comment="", tag=lambda name: name):
    def sentence(words, tags):
        return "".join(line.format(word, tag(tags[n]), n + 1) + "\n" for n, word in enumerate(words))

    return "\n".join(comment + sentence(*each) for each in zip(SENTENCES, TAGS, strict=True))


def token_table(column, value):
    rows = [(value(s, n), word, TAGS[s][n]) for s, words in enumerate(SENTENCES) for n, word in enumerate(words)]
    return sheet((column, "words", "labels"), *rows)


TAGGED = {
    "bare.conll": conll("{}\t{}", tag=lambda name: name[0]),
    "bare.tsv": conll("{}\t{}", tag=lambda name: name[0]),
    "suffixes.conll": conll("{}\t{}", tag=lambda name: "-".join(name.split("-")[::-1])),
    "comments.conll": conll("{} _ _ {}", "# id 4c\tdomain=dev\n"),
    "layers.tsv": conll("{2}\t{0}\t{1}\tO", "#\thttp://example.org\t[2021]\t\n").replace("I-CITY\tO", "I-CITY\tB-X"),
    "chunks.txt": conll("{} B-NP {}").replace("B-NP O", "O O", 1),
    "numbered.csv": token_table("sentence_no", lambda sentence, token: sentence),
    "padded.csv": token_table("sentence_id", lambda sentence, token: sentence).replace(",", ", "),
    "empty row.csv": token_table("sentence_id", lambda sentence, token: sentence).replace("0,van", ",,\r\n0,van"),
    "any name.csv": token_table("utt", lambda sentence, token: f"u{sentence}"),
    "counted.csv": token_table("position", lambda sentence, token: token),
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_tokens(reads, name):
    found = reads(TAGGED[name], name)
    assert [text for text, _ in found.rows] == list(map(" ".join, SENTENCES))
    assert marked(found) == MARKED


def test_tags_with_mistakes_among_them_are_no_classes(reads):
    with pytest.raises(InputError, match='row 3: "car" is no tag like the others'):
        reads(TAGGED["numbered.csv"].replace("B-CAR", "car").replace("I-CAR", "car"))


def test_a_blank_token_is_skipped_and_its_sentence_stays_whole(reads):
    found = reads(conll("{}\t{}").replace("left", " \tO\nleft").replace("it\tO\n", "it\tO\n\tO\n"), "a.conll")
    assert marked(found) == MARKED
    assert "Skipped 2 rows (has a blank token), from row 4" in found.remarks


def studio(text, *results):
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": list(results)}]}


def region(city, **more):
    return {"value": {"start": 3, "end": 3 + len(city), **more}}


ANNOTATED = [[f"To {city}", {"entities": [[3, 3 + len(city), "CITY"]]}] for city in CITIES]


@pytest.mark.parametrize(
    "document",
    [
        ANNOTATED,
        {"classes": ["CITY"], "annotations": [None, *ANNOTATED]},
        [studio(f"To {city}", region(city, labels=["CITY"]), region(city, text=["Q7"])) for city in CITIES],
    ],
)
def test_exports_of_spans(reads, document):
    assert marked(reads(json.dumps(document), "a.json")) == [[city] for city in CITIES]


# Labels


def test_label_studios_choices(reads):
    def export(*choices):
        results = ({"from_name": "queue", "value": {"choices": each}} for each in choices)
        return json.dumps([studio(f"My {thing}", result) for thing, result in zip(THINGS, results, strict=False)])

    assert reads(export(["a"], ["b"]), "a.json").rows == [("My stove", "a"), ("My bench", "b")]
    assert reads(export(["a"], ["a", "b"]), "a.json").rows == [("My stove", ["a"]), ("My bench", ["a", "b"])]


def test_flags_are_labels_by_their_place(reads):
    rows = [{"text": "a", "labels": [True, True, False]}, {"text": "b", "labels": [False, False, True]}]
    assert reads(jsonl(rows), "a.jsonl").rows == [("a", ["0", "1"]), ("b", ["2"])]


def test_a_column_for_each_of_a_rows_labels(reads):
    rows = [("The stove will not light", "K-1", "gas", "urgent"), ("The bench has a crack", "K-2", "wood", "")]
    expected = [(rows[0][0], ["gas", "urgent"]), (rows[1][0], ["wood"])]
    assert reads(sheet(("Summary", "Issue key", "Labels", "Labels"), *rows)).rows == expected
    assert reads(sheet(("text", "key", "first", "second"), *rows), label_column="first,second").rows == expected


def test_a_formulas_error_is_no_value(reads):
    found = reads("text,label\nhello,a\nbye,#N/A\n#REF!,a\nagain,b\nmore,#DIV/0!\n#WOW!,b\n")
    assert found.rows == [("hello", "a"), ("again", "b"), ("#WOW!", "b")]
    assert "Skipped 2 rows (has no label)" in found.remarks
    assert "Skipped 1 row (has no text)" in found.remarks


# Which kind


def test_naming_columns_does_not_choose_the_kind(reads):
    assert marked(reads(TAGGED["numbered.csv"], text_columns="words", label_column="labels")) == MARKED
    rows = jsonl({"id": n, "translation": {"nl": a, "en": b}} for n, (a, b, _) in enumerate(SEARCHES))
    found = reads(rows, "a.jsonl", text_columns="translation.en", label_column="translation.nl")
    assert found.summary["kind"] == "seq2seq"
    assert found.rows == [(b, a) for a, b, _ in SEARCHES]
    for kind, names in {"instruct": ("prompt", "response"), "embeddings": ("query", "positive")}.items():
        content = sheet((*names, "team"), *((a, b, "xy"[n % 2]) for n, (a, b, _) in enumerate(SEARCHES)))
        assert reads(content, text_columns=names[0], label_column=names[1]).summary["kind"] == kind
        assert reads(content, text_columns=names[0], label_column="team").summary["kind"] == "binary"


def test_classification_is_not_what_remains(reads):
    content = sheet(("text", "better"), *(each[:2] for each in SEARCHES))
    for options in ({}, {"text_columns": "text", "label_column": "better"}):
        with pytest.raises(InputError, match=r"hold no labels.* Set kind to one of .*transform="):
            reads(content, **options)
    assert reads(content, kind="seq2seq", label_column="better").rows == [each[:2] for each in SEARCHES]


def test_a_list_is_not_a_text(reads, function):
    rows = jsonl({"text": ["Hello there", thing], "label": "ab"[n % 2]} for n, thing in enumerate(THINGS))
    with pytest.raises(InputError, match=r'"text" holds lists.* join the items with transform='):
        reads(rows, "a.jsonl")
    join = function("return record | {'text': ' '.join(record['text'])}")
    assert reads(rows, "a.jsonl", transform=join).rows[0] == ("Hello there stove", "a")


def test_a_list_of_answers_is_learned_as_json_only_if_asked(reads):
    rows = jsonl({"prompt": prompt, "response": answers} for prompt, *answers in SEARCHES)
    with pytest.raises(InputError, match=r'"response" holds lists of texts.* set label_column'):
        reads(rows, "a.jsonl")
    assert json.loads(reads(rows, "a.jsonl", label_column="response").rows[0][1]) == list(SEARCHES[0][1:])


@pytest.mark.parametrize(
    ("column", "label", "kind"),
    [
        ("label", lambda n: "BO"[n % 2], "binary"),
        ("code", lambda n: f"A0{n % 3}", "multiclass"),
        ("pos", lambda n: n % 2, "binary"),
        ("score", lambda n: f"{n}.5" if n else "n/a", "regression"),
        ("labels", lambda n: f"a{n % 5}, b{n % 7}, c" if n else "c", "multilabel"),
    ],
)
def test_labels_that_resemble_something_else_stay_labels(reads, column, label, kind):
    content = sheet(("text", column), *((f"the text of row {n}", label(n)) for n in range(30)))
    assert reads(content, label_column=column).summary["kind"] == kind


# Several references


def test_a_list_of_targets_is_several_references(reads, tmp_path):
    frame = pd.DataFrame({"source": [a for a, *_ in SEARCHES], "target": [list(each[1:]) for each in SEARCHES]})
    expected = [(source, target) for source, *targets in SEARCHES for target in targets]
    assert reads(frame.to_json(orient="records"), "a.json").rows == expected
    assert reads(frame.to_parquet(), "a.parquet").rows == expected
    assert reads(sheet(("source", "a", "b"), *SEARCHES), kind="seq2seq", label_column="a,b").rows == expected
    assert pin_data(DataSource(data=str(tmp_path / "a.json")), Access()).read(tmp_path)[0].schema.multi_label
    frame["target"] = frame["target"].map(json.dumps)
    assert reads(frame.to_json(orient="records"), "b.json").rows == list(frame.itertuples(index=False))


def test_several_references_are_scored_as_sacrebleu_does():
    outputs = ["the old stove is in the shop now", "a bench has a long crack"]
    first = ["the stove is in the shop now", "the bench has a long crack in it"]
    second = ["the old stove is being mended", None]
    written = Outputs([0, 1, 2], ["a", "a", "b"], [first[0], second[0], first[1]], [outputs[0], *outputs])
    for name, expected in (("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)):
        found = outcomes_of(written, name, by_source=True).score(name)
        assert found == pytest.approx(expected(outputs, [first, second]).score)
    assert outcomes_of(written, "rouge_l", by_source=True).score("rouge_l") == pytest.approx((14 / 15 + 10 / 14) / 2)


# Searches


def triples(found):
    return [(query, label["positive"], *label["negatives"]) for query, label in found.rows]


def judged(column, bad, good):
    rows = [row for query, a, b in SEARCHES for row in ((query, b, bad), (query, a, good))]
    return sheet(("query", "passage", column), *rows)


def test_pairs_that_are_judged_irrelevant_are_negatives(reads):
    assert triples(reads(judged("relevance", 0, 2))) == SEARCHES
    found = reads(judged("relevance", "0.0e0", 1) + "mend a stove,Perhaps.,#N/A\n")
    assert triples(found) == SEARCHES
    assert "Skipped 1 row (was not judged)" in found.remarks
    assert triples(reads(judged("label", False, True), text_columns="query", label_column="passage")) == SEARCHES


def test_a_column_that_may_be_a_judgement_stops_the_run(reads, function):
    with pytest.raises(InputError, match=r'"clicked" may say .* transform=.* set label_column=passage to learn'):
        reads(judged("clicked", "no", "yes"), kind="embeddings")
    assert len(reads(judged("clicked", "no", "yes"), label_column="passage").rows) == 10

    rows = jsonl({"prompt": a, "response": b, "correct": n > 1} for n, (a, b, _) in enumerate(SEARCHES))
    with pytest.raises(InputError, match=r'"correct" may say .* transform=.* set text_columns=prompt to learn'):
        reads(rows, "a.jsonl")
    assert len(reads(rows, "a.jsonl", text_columns="prompt").rows) == 5
    found = reads(rows, "a.jsonl", transform=function("return record if record['correct'] else None"))
    assert [answer for _, answer in found.rows] == [b for _, b, _ in SEARCHES[2:]]


def test_ids_are_not_documents(reads):
    with pytest.raises(InputError, match='"pos" holds ids such as "500"'):
        reads(jsonl({"query": a, "pos": [500 + n], "neg": [9]} for n, (a, *_) in enumerate(SEARCHES)), "a.jsonl")


def test_a_passages_body(reads):
    def rows(key):
        return jsonl({"query": a, "positive_passages": [{"title": "Help", key: b}]} for a, b, _ in SEARCHES)

    assert triples(reads(rows("content"), "a.jsonl")) == [(a, f"Help {b}") for a, b, _ in SEARCHES]
    with pytest.raises(InputError, match=r'row 1: a document has the keys "title", "para".* Call that "text"'):
        reads(rows("para"), "a.jsonl")


BEIR = {
    "queries.jsonl": jsonl({"_id": f"q{n}", "text": each[0]} for n, each in enumerate(SEARCHES)),
    "corpus.jsonl": jsonl(
        {"_id": f"d{n}{side}", "title": "", "text": each[side]} for n, each in enumerate(SEARCHES) for side in (1, 2)
    ),
    "qrels/train.tsv": "query-id\tcorpus-id\tscore\n" + "".join(f"q{n}\td{n}1\t1\nq{n}\td{n}2\t0\n" for n in range(5)),
}


def test_a_beir_folder(tmp_path):
    (tmp_path / "qrels").mkdir()
    for name, content in BEIR.items():
        (tmp_path / name).write_text(content)
    assert triples(read(tmp_path)) == SEARCHES
    assert read(tmp_path).remarks == ""
    for options in ({}, {"kind": "embeddings"}):
        with pytest.raises(InputError, match=r"holds ids.* folder"):
            read(tmp_path / "qrels/train.tsv", text_columns="query-id", label_column="corpus-id", **options)
    before = pin_data(DataSource(data=str(tmp_path)), Access()).content
    (tmp_path / "corpus.jsonl").write_text(BEIR["corpus.jsonl"].replace("shop", "smith"))
    assert pin_data(DataSource(data=str(tmp_path)), Access()).content != before


def test_a_beir_folder_in_s3(s3_store):
    for name, content in BEIR.items():
        key = f"{s3_store.removeprefix('s3://tests/')}/{name}"
        boto3.client("s3").put_object(Bucket="tests", Key=key, Body=content.encode())
    assert triples(read(s3_store)) == SEARCHES


# Conversations


def calling(call, schema=None):
    tool = {"name": "find", "parameters": schema or {"type": "object"}}
    answer = {"role": "assistant", "content": "", "tool_calls": [{"name": "find", **call}]}
    return {"messages": [{"role": "user", "content": "Find it"}, answer], "tools": [tool]}


def test_a_calls_arguments_are_read_or_missed_aloud(reads):
    ((_, answer),) = reads(jsonl([calling({"args": {"n": 1}, "type": "tool_call"})]), "a.jsonl").rows
    assert json.loads(answer)["tool_calls"][0]["function"]["arguments"] == {"n": 1}
    with pytest.raises(InputError, match=r'no arguments, but it has "payload"\. Call them "arguments"'):
        reads(jsonl([calling({"payload": {"n": 1}})]), "a.jsonl")


def test_a_pattern_that_backtracks_takes_no_time(reads):
    def row(pattern, name):
        return jsonl([calling({"arguments": {"name": name}}, {"properties": {"name": {"pattern": pattern}}})])

    started = time.monotonic()
    assert "does not fit" in reads(row(r"^([a-z]+\s?)*$", "some words " * 9 + "!"), "a.jsonl").remarks
    assert "does not fit" not in reads(row(r"^([a-z]+\s?)*$", "some words"), "a.jsonl").remarks
    with pytest.raises(InputError, match=r"row 1: a tool's pattern .* takes too long"):
        reads(row("^(a|aa)+$", "a" * 90 + "!"), "a.jsonl")
    assert time.monotonic() - started < 20


def test_a_schema_that_is_nested_too_deeply(reads):
    tools = '[{"name": "find", "parameters": ' + '{"items": ' * 300 + "{}" + "}" * 301 + "]"
    with pytest.raises(InputError, match=r"row 1: .* at most 100 levels"):
        reads(jsonl([calling({}) | {"tools": tools}]), "a.jsonl")


def test_a_transcript_is_its_messages(reads):
    prompt = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Any news?\n\nAssistant:"
    ((messages, answers),) = reads(jsonl([{"prompt": prompt, "chosen": " Yes.", "rejected": " No."}]), "a.jsonl").rows
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Any news?")]
    assert [(each["role"], each["content"]) for each in json.loads(messages)] == turns
    assert answers == {"chosen": "Yes.", "rejected": "No."}
    assert reads(jsonl([{"prompt": prompt, "completion": " Yes."}]), "a.jsonl").rows == [(messages, "Yes.")]


# Irregular rows

_ASKED = "\n\nHuman: Hi\n\nAssistant: "
IRREGULAR = {
    "turn.jsonl": (
        "",
        jsonl([{"chosen": f"{_ASKED}Yes", "rejected": f"{_ASKED}No"}]),
        jsonl([{"chosen": f"{_ASKED}Yes\n\nAssistant: Sure", "rejected": f"{_ASKED}No"}]),
    ),
    "result.jsonl": ("", jsonl([studio("To Quito", region("Quito", labels=["CITY"]))]), jsonl([studio("To", "?")])),
    "cut.jsonl": ("", jsonl([{"text": "a", "label": "x"}]), '{"text": "a", "la\n'),
    "role.jsonl": ("", jsonl([calling({})]), jsonl([{"messages": [{"content": "Hi"}]}])),
    "stray.csv": ("text,label\n", "hello,a\n", "well, then,b\n"),
    "short.conll": ("", "To\tO\nQuito\tB-CITY\n\n", "To\tO\nold\nQuito\tB-CITY\n\n"),
    "tags.jsonl": ("", jsonl([{"tokens": ["a", "b"], "tags": ["O", "B-X"]}]), jsonl([{"tokens": ["a"], "tags": []}])),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_a_few_irregular_rows_are_skipped_and_many_refuse_the_file(reads, name):
    start, good, bad = IRREGULAR[name]
    found = reads(start + good * 4 + bad + good * 5, name)
    assert len(found.rows) == 9
    assert "Skipped 1 row (is irregular)" in found.remarks
    with pytest.raises(InputError, match=r"row \d+: .* 4 are irregular, which is too many to skip"):
        reads(start + good * 6 + bad * 4, name)


# Transforms

NESTED = [{"team": "a", "notes": ["one", "two"]}, {"team": "b", "notes": []}, {"team": "c", "notes": ["three"]}]
SPREAD = "return [{'text': note, 'label': record['team'], 'size': len(note)} for note in record['notes']]"


def test_a_transform_gives_none_one_or_several(reads, function):
    expected = [("one", "a"), ("two", "a"), ("three", "c")]
    found = reads(jsonl(NESTED), "a.jsonl", transform=function(SPREAD))
    assert found.rows == expected
    assert "transform left out 1 record of 3" in found.remarks
    assert reads(pd.DataFrame(NESTED).to_parquet(), "a.parquet", transform=function(SPREAD)).rows == expected
    lines = function("yield {'text': record['text'].upper(), 'label': record['label']}")
    assert reads("text,label\none,a\ntwo,b\n", transform=lines).rows == [("ONE", "a"), ("TWO", "b")]
    pairs = function("return {'text': record[1], 'label': record[0] + 1}")
    assert reads('[[1, "one"], [2, "two"]]', "a.json", transform=pairs).rows == [("one", "2"), ("two", "3")]


def test_transformed_rows_keep_their_own_columns_and_their_lines(tmp_path, function):
    (tmp_path / "a.jsonl").write_text(jsonl(NESTED))
    source = DataSource(data=str(tmp_path / "a.jsonl"), transform=function(SPREAD))
    rows, _ = pin_data(source, Access()).read(tmp_path)
    kept = [(table.place_of(row), cells[0]) for table, row, cells in rows.log.kept_rows("train")]
    assert kept == [((source.data, 1), "one"), ((source.data, 1), "two"), ((source.data, 3), "three")]
    rows, _ = pin_unlabelled(source, Access(), None, kind_of("text")).read(tmp_path)
    assert [text for text, *_ in read_rows(rows.files["test"])] == ["one", "two", "three"]


def test_a_transforms_source_is_in_the_key_and_its_path_is_not(tmp_path, function):
    (tmp_path / "a.jsonl").write_text(jsonl(NESTED))

    def keyed(transform):
        source = DataSource(data="a.jsonl", transform=transform)
        return pin_data(source, Access(tmp_path)).options, pin_unlabelled(
            source, Access(tmp_path), None, kind_of("text")
        ).options

    first = keyed(function(SPREAD))
    assert keyed("convert.py:convert") == keyed(function(SPREAD, "other.py")) == first
    edited = keyed(function("return None"))
    assert edited[0] != first[0]
    assert edited[1] != first[1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {'text': record['notes'][0]}", r"a\.jsonl, row 2: transform failed \(IndexError"),
        ("return 'text'", "row 1: transform gave .* Let it return a dict"),
        ("return None", "transform gave no record"),
        ("return (", r"transform: .* failed \(SyntaxError"),
    ],
)
def test_a_transform_that_fails_says_where(reads, function, body, message):
    with pytest.raises(InputError, match=message):
        reads(jsonl(NESTED), "a.jsonl", transform=function(body))


def test_every_form_that_reads_data_takes_a_transform():
    forms = [*training_forms().values(), AutoParameters, DownloadParameters, EvaluateParameters, PredictParameters]
    assert [
        form for form in forms if "text_columns" in form.model_fields and "transform" not in form.model_fields
    ] == []


def test_absurd_sizes_are_refused_at_once():
    for deployment in ("text", "glue"):
        with pytest.raises(InputError, match=r"epochs: 1e\+308 is not valid"):
            training_forms()[deployment].parse({"data": "a.csv", "epochs": 1e308})
    with pytest.raises(InputError, match="it makes 1,000,000 trials"):
        SweepForm.parse({"grid": {"seed": list(range(10**6))}})
