"""Files as people save them give the rows of a clean file, or a refusal that says what to do."""

import bz2
import csv
import gzip
import io
import json
import random
import zipfile

import openpyxl
import pandas as pd
import pytest

from prefect_finetune.errors import InputError
from tests.support.bench import rows_of
from tests.support.reading import read

ROWS = [
    ('The café said "no", twice; then left', "bug"),
    ("It's broken | again\nand again", "billing"),
    ("007", "bug"),
    ("null", "billing"),
    ("Please send the invoice once more", "bug"),
    ("Where is the parcel that I ordered?", "billing"),
]
TABLE = [("text", "label"), *ROWS]
FRAME = pd.DataFrame(ROWS, columns=TABLE[0])


def written(rows=TABLE, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


CLEAN = written()
SAME = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.txt": written(delimiter="\t").encode("utf-16"),
    "utf16-unmarked.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.encode("cp1252"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": written(delimiter=";"),
    "tabs.csv": written(delimiter="\t"),
    "pipes.txt": written(delimiter="|"),
    "sep-line.csv": "sep=;\n" + written(delimiter=";"),
    "all-quoted.CSV": written(quoting=csv.QUOTE_ALL),
    "single-quotes.csv": written(quotechar="'"),
    "backslashes.csv": CLEAN.replace('""', '\\"'),
    "spaced.csv": CLEAN.replace(",b", ", b").replace("text,label", "text, label"),
    "no-header.csv": written(ROWS),
    "title.csv": "Support tickets, March\n\n" + CLEAN,
    "notes.csv": written([("Exported", "2026-03-01"), ("By", "the desk"), (), *TABLE]),
    "header-case.csv": written([(" TEXT ", "Label "), *ROWS]),
    "other-names.csv": written([("Message", "Queue"), *ROWS]),
    "empty-rows.csv": written([*TABLE[:3], (), ("", ""), (" ",), *TABLE[3:], ("", "")]),
    "empty-columns.csv": written([(*row, "", "") for row in TABLE]),
    "index.csv": FRAME.to_csv(),
    "row-names.csv": written([TABLE[0], *((number, *row) for number, row in enumerate(ROWS, 1))]),
    "short-rows.csv": written([(*TABLE[0], "note"), (*ROWS[0], "seen"), *ROWS[1:]]),
    "reversed.csv": written([row[::-1] for row in TABLE]),
    "joined.csv": written(TABLE[:4]) + "\ufeff" + written([TABLE[0], *TABLE[4:]]),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "packed.tsv.bz2": bz2.compress(written(delimiter="\t").encode()),
    "rows.jsonl": FRAME.to_json(orient="records", lines=True),
    "lines.json": FRAME.to_json(orient="records", lines=True).encode("utf-16"),
    "misnamed.txt": FRAME.to_json(orient="records", lines=True),
    "rows.jsonl.gz": gzip.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "array.json": FRAME.to_json(orient="records", indent=2),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
    "lists.json": json.dumps(FRAME.to_dict(orient="list")),
    "rows.parquet": FRAME.to_parquet(),
    "rows.parquet.gz": gzip.compress(FRAME.to_parquet()),
    "book.xlsx": workbook(Data=[("Tickets",), (), *TABLE], Notes=[("Ask the desk",)]),
    "book.xlsx.gz": gzip.compress(workbook(Data=TABLE)),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows(reads, name):
    assert reads(SAME[name], name).rows == ROWS


def test_text_stays_text(reads):
    found = reads(b'\xef\xbb\xbftext; label\r\nnull;NA\r\n"a;b";None\r\n007;NA\r\n')
    assert found.rows == [("null", "NA"), ("a;b", "None"), ("007", "NA")]
    assert found.summary["labels"] == {"NA": 2, "None": 1}
    assert found.summary["skipped"] == 0
    assert reads('{"text": 1.10, "label": true}\n{"text": 2, "label": false}', "a.jsonl").rows == [
        ("1.10", "true"),
        ("2", "false"),
    ]


def test_a_workbooks_numbers_are_read_as_shown(reads):
    book, buffer = (
        openpyxl.load_workbook(io.BytesIO(workbook(Data=[("text", "label"), (7, 1.0), ("b", 2)]))),
        io.BytesIO(),
    )
    book["Data"]["A2"].number_format = "000"
    book.save(buffer)
    assert reads(buffer.getvalue(), "book.xlsx").rows == [("007", "1"), ("b", "2")]


def test_a_western_file_with_a_little_old_damage_is_still_read(reads):
    rows = [
        ("It\u2030\xdb\xf7s a prize of \xe5\xa3900 that you have won, so call us on this number now", "spam"),
        ("Fine", "ham"),
    ]
    found = reads(written([("v2", "v1"), *rows * 20]).encode("cp1252"))
    assert found.rows == rows * 20
    assert "was read as Windows-1252" in found.remarks


def test_another_one_byte_encoding_shows_its_nonsense_and_the_remedy(reads):
    content = "text,label\nжди щит,a\nящик щит,b\n".encode("cp1251")
    assert 'was read as Windows-1252: row 2 has "æäè". If not, set encoding' in reads(content).remarks
    assert reads(content, encoding="cp1251").rows == [("жди щит", "a"), ("ящик щит", "b")]
    mixed = "text,label\ncafé,a\n".encode() + "naïve,b\n".encode("cp1252")
    assert 'was read as Windows-1252: row 2 has "cafÃ©"' in reads(mixed).remarks


def test_a_very_long_cell(reads):
    assert len(reads(written([*TABLE, ("word " * 1_000_000 + "end", "bug")])).rows[-1][0]) == 5_000_003


def test_quotes_that_are_just_text(reads):
    rows = [('" Yes , " he said', "a"), ("No", "b"), ('She said " no', "a")]
    assert reads("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows), "a.tsv").rows == rows


SWALLOWED = 'text\tlabel\n"Opens here\ta\nplain\tb\ncloses here"\ta\nlast\tb\n'
RAGGED = "text,label\nhello,a\nwell, then,b\nbye,b\nagain,a,seen\n"


@pytest.mark.parametrize(
    ("content", "message", "option", "rows"),
    [
        (SWALLOWED, "row 2: a quote opens here and closes rows later. Set quote=none", {"quote": "none"}, 4),
        (RAGGED, "row 3: it has 3 cells", {"text_columns": "text", "label_column": "label"}, 3),
        ("one,x\nthree,y\nfour,z\nfive,y\nsix,z\nseven,z\n", "row 1: .* Set header=true", {"header": False}, 6),
        ("".join(f"a b c {i};x|{i % 2}\n" for i in range(9)), "Set separator=semicolon or", {"separator": "|"}, 9),
        (workbook(A=TABLE, B=TABLE[:4]), 'several sheets \\("A", "B"\\). Set sheet', {"sheet": "B"}, 3),
        ("text,team,urgent\n" + "a b c,x,0\nd e f,y,1\n" * 3, "could each be the label", {"label_column": 3}, 6),
        ("title,body,label\na b,c d e,x\nf g,h i j,y\n", "could each be the text", {"text_columns": "title body"}, 2),
        ('text;score\na;"1,234"\nb;"2,500"\n', 'row 2: "1,234" can be read in two', {"decimal": "comma"}, 2),
        ("text,n\n" + "".join(f"t {i},{i * 7 % 31}\n" for i in range(30)), "Set kind=", {"kind": "regression"}, 30),
        ("text,score\na,1.5\nb,2.5\nc,3\nd,about 3\n", 'row 5: "about 3" is not a number', {"kind": "regression"}, 3),
        (
            "a long first sentence here,n/a\n" + "another long sentence here,1\nyet one more sentence,0\n" * 3,
            "header=",
            {"header": False},
            7,
        ),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(reads, content, message, option, rows):
    with pytest.raises(InputError, match=rf"rows\.csv.*{message}"):
        reads(content)
    assert len(reads(content, **option).rows) == rows


def test_stray_cells_are_counted_and_never_become_a_class(reads):
    found = reads(RAGGED, text_columns=1, label_column=2)
    assert found.rows == [("hello", "a"), ("bye", "b"), ("again", "a")]
    assert "2 rows had stray cells outside the table's columns" in found.remarks
    assert found.summary["skipped"] == 1


def test_rows_that_are_left_out_are_counted_with_their_reasons(reads):
    found = reads("id,text,score\n,(words),(0-5)\n1,a,1.5\n2,b,\n3,,2\n4,c,#N/A\n5,d,2.5\n6,e\n,Total,6\n")
    assert found.rows == [("a", 1.5), ("d", 2.5)]
    assert found.summary["skipped"] == 6
    reasons = {entry["reason"]: entry["rows"] for entry in found.summary["skipped_rows"]}
    assert reasons == {
        "holds units": 1,
        "has no text": 1,
        "is a total": 1,
        "has no label": 3,
    }
    assert "Skipped 3 rows (has no label), from row 4 of" in found.remarks
    assert "1 row (has a label that is not a number)" in reads("text,score\na,1.5\nb,n/a\nc,2.5\n").remarks


def zipped(**files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


REFUSED = {
    "empty.csv": (b"", "it is empty"),
    "blank.csv": (b"\xef\xbb\xbf\r\n,,\r\n", "it is empty"),
    "empty.json": (b"[]", "it is empty"),
    "header.csv": ("text,label\n", "a header and no rows"),
    "binary.csv": (random.Random(0).randbytes(4000), "it is a binary file"),
    "page.csv": ("<!DOCTYPE html><html></html>", "it is a document"),
    "archive.csv": (zipped(a="text,label"), "it is an archive"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-20], "cannot be unpacked"),
    "cut.parquet": (FRAME.to_parquet()[:-20], "cannot be read"),
    "unclosed.csv": ('text,label\n"a, b",x\n"c,y\nd,x\n', "row 3: a quoted cell is not closed"),
    "bad.jsonl": ('{"text": "a", "label": 1}\n{"text": "b",\n', "row 2: it is not valid JSON"),
    "unlabelled.csv": ("id,text\n1,a b c\n2,d e f\n3,g h i\n", "no column holds labels"),
    "deep.json": ("[" * 100_000, "deeper than the limit of 100"),
    "deep.jsonl": ('{"text": "a", "label": ' + "[" * 101 + "]" * 101 + "}", "deeper than the limit of 100"),
    "cell.csv": (lambda: written([*TABLE, ("x, " * 3_400_000, "bug")]), "limit of 10,000,000 characters"),
    "cell.jsonl": (lambda: json.dumps({"text": "x" * 10_000_001, "label": 1}), "limit of 10,000,000 characters"),
    "bomb.csv.gz": (lambda: gzip.compress(bytes(2**24)) * 80, "limit of 250 times its size"),
    "bomb.xlsx": (lambda: zipped(**{"xl/workbook.xml": bytes(300 * 2**20)}), "limit of 250 times its size"),
    "classes.csv": (
        lambda: "text,label\n" + "".join(f"t,c{i // 3}\n" for i in range(30_003)),
        "limit of 10,000 classes",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_says_why(reads, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        reads(content() if callable(content) else content, name)


def test_a_missing_column_is_named(reads):
    with pytest.raises(
        InputError, match=r'label_column names "lable", and there is no such column. Did you mean "label"'
    ):
        reads(CLEAN, label_column="lable")
    with pytest.raises(InputError, match="a position from 1"):
        reads(CLEAN, text_columns=0)


def test_a_name_may_hold_spaces(reads):
    content = written([("What they wrote", "Other words", "Sent to"), *((text, text, label) for text, label in ROWS)])
    assert reads(content, text_columns="what they wrote", label_column="Sent to").rows == ROWS


@pytest.mark.parametrize(
    ("file", "task", "split", "rows", "positives"),
    [
        ("MRPC/train.tsv", "mrpc", "train", 3668, 2474),
        ("MRPC/dev.tsv", "mrpc", "validation", 408, 279),
        ("MRPC/msr_paraphrase_test.txt", "mrpc", "test", 1725, 1147),
        ("CoLA/in_domain_train.tsv", None, None, 8551, 6023),
    ],
)
def test_real_files(real_glue, file, task, split, rows, positives):
    found = read(real_glue.parent / "raw" / file)
    assert len(found.rows) == rows
    assert found.summary["labels"]["1"] == positives
    assert found.summary["skipped"] == 0
    if task:
        official = rows_of(real_glue / task, f"{split}-00000-of-00001")
        assert found.rows == [(row["sentence1"], row["sentence2"], str(row["label"])) for row in official]


WORDS = [
    "null",
    "NA",
    "007",
    "café",
    "it's",
    '"quoted"',
    '5"',
    "'tis",
    "a,b",
    "x;y",
    "p|q",
    "two\nlines",
    "t\tab",
    "\\",
]
WORDS += ["the", "parcel", "never", "came", "and", "nobody", "answers"] * 3


def random_case(chance):
    classes = chance.choice([["0", "1"], ["1", "2", "5"], ["NA", "None", "yes"], ["a b", "c"]])
    words = chance.sample(WORDS, chance.randint(3, len(WORDS)))
    count = chance.choice([3, 8, 40, 120])
    rows = [(" ".join(chance.choices(words, k=chance.randint(1, 12))), chance.choice(classes)) for _ in range(count)]
    header = chance.choice([None, ("text", "label"), ("Review ", " CATEGORY"), ("utt", "queue")])
    table = [list(row) for row in [header, *rows] if row]
    if chance.random() < 0.3:
        table = [row[::-1] for row in table]
    if chance.random() < 0.3:
        table = [["" if header and not number else str(number), *row] for number, row in enumerate(table)]
    if chance.random() < 0.2:
        table = [[*row, ""] for row in table]
    if chance.random() < 0.2:
        table.insert(chance.randint(1, len(table)), [])
    if header and chance.random() < 0.2:
        table = [["Export of March"], [], *table]
    dialect = {
        "delimiter": chance.choice(",;\t|"),
        "quotechar": chance.choice('"""\''),
        "quoting": chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "lineterminator": chance.choice(["\n", "\r\n"]),
    }
    content = written(table, **dialect).encode(chance.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    return header, rows, gzip.compress(content) if chance.random() < 0.1 else content


def is_ambiguous(header, rows):
    """No familiar name says what the columns are, and nor do the labels."""
    labels = [label for _, label in rows]
    if header and header[0] != "utt":
        return False
    if len(set(labels)) == len(labels):
        return True  # they could be ids, or texts
    return not labels[0].isdigit() and (
        len(rows) < 20 if header else labels[0] not in labels[1:]
    )  # a name, or a class?


def test_random_tables_in_random_dialects_come_back_unless_they_are_ambiguous(reads):
    for seed in range(600):
        header, rows, content = random_case(random.Random(seed))
        try:
            assert reads(content).rows == rows, f"seed {seed}"
        except InputError as error:
            assert is_ambiguous(header, rows) is True, f"seed {seed}: {error}"
            assert "Set " in str(error), f"seed {seed}: {error}"


def test_an_accent_that_comes_late_decides_the_encoding(reads):
    rows = [("plain words", "a")] * 30_000 + [("café", "b")]
    for encoding in ("utf-8", "cp1252"):
        assert reads(written([TABLE[0], *rows]).encode(encoding)).rows == rows


@pytest.mark.parametrize("control", ["\0", "\a", "\x1b[32m", "\x7f"])
def test_a_control_character_is_text(reads, control):
    found = reads(f"text,label\nred {control} alert,a\n" + "some more text,b\n" * 40)
    assert found.rows[0] == (f"red {control} alert", "a")
    assert found.remarks == ""


def test_a_first_quote_that_comes_late(reads):
    plain = "text,label\n" + "plain words,a\n" * 998
    assert reads(plain + '"one,\ntwo\nthree",b\n').rows[-1] == ("one,\ntwo\nthree", "b")
    assert reads(plain + "more words,a\n" * 9 + '"Hi" he said,b\n').rows[-1] == ('"Hi" he said', "b")


def test_commas_in_prose_and_a_space_before_a_quote(reads):
    rows = [(f"well, yes, this is text {n}", "ab"[n % 2]) for n in range(30)]
    assert reads(written(rows, delimiter="\t"), "a.tsv").rows == rows
    assert reads('label,text\na,one\nb,two\na, "three, four"\n').rows[-1] == ("three, four", "a")
