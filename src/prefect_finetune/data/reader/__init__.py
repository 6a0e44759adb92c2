"""One reader for every file of rows. It gives the rows that a person sees, or names the option that settles a doubt."""

import re
from dataclasses import replace
from pathlib import Path

from prefect_finetune.data.reader import beir, conll, documents
from prefect_finetune.data.reader.columnar import read_columnar
from prefect_finetune.data.reader.delimited import read_delimited
from prefect_finetune.data.reader.files import File, suffix_of
from prefect_finetune.data.reader.records import MAX_DOCUMENT_BYTES, read_json
from prefect_finetune.data.reader.table import Table, empty, file_error
from prefect_finetune.data.reader.text import Text
from prefect_finetune.data.reader.workbook import read_workbook
from prefect_finetune.spec.reading import Reading

_JSON_START = re.compile(r'\s*(\{\s*("[^"]*"\s*:|\})|\[\s*(\{\s*"|\[\s*"|$))')
_NO_TABLES = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as plain xlsx or CSV.",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"(?i)\s*(%PDF|<!doctype html|<html|<\?xml)": "a document, not a table. Give CSV, JSON, Parquet or xlsx.",
}


def open_table(file: File, options: Reading, scratch: Path) -> Table:
    """The content decides the format, since names often lie."""
    if file.documents or suffix_of(file.name) in documents.MARKDOWN:
        return documents.read_documents(file, options, scratch)
    if file.lookups:
        judgements = open_table(replace(file, lookups=()), options, scratch)
        queries, corpus = (open_table(each, Reading(encoding=options.encoding), scratch) for each in file.lookups)
        return beir.with_texts(judgements, queries, corpus)
    file = file.unpacked(scratch)
    head = file.head()
    suffix = suffix_of(file.name)
    if not head.strip(b" \t\r\n\x00\xef\xbb\xbf\xff\xfe"):
        raise empty(file.name)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")) or suffix == ".parquet":
        return read_columnar(file)
    if head.startswith(b"PK\x03\x04"):
        return read_workbook(file, options)
    for magic, what in _NO_TABLES.items():
        if re.match(magic, head):
            raise file_error(file.name, f"it is {what}")
    text = Text(file, options.encoding)
    start = next((line for line in text.lines(MAX_DOCUMENT_BYTES) if line.strip()), "")
    if options.separator:
        table = read_delimited(text, options)
    elif suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start[:4096]):
        table = read_json(text, options)
    elif suffix in conll.SUFFIXES or conll.is_conll(text):
        table = conll.read_conll(text, options)
    else:
        table = read_delimited(text, options)
    table.facts["encoding"] = text.encoding
    table.warnings += text.warnings
    return table
