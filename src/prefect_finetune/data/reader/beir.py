"""BEIR's folders: queries and a corpus, and for each split a file that judges pairs of their ids."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from prefect_finetune.data.reader.records import with_records
from prefect_finetune.data.reader.table import Table, as_cell, file_error, require_few
from prefect_finetune.formatting import quoted


def lookups_among(names: Collection[str]) -> list[str]:
    """Return the files of the queries and of the corpus, if these are the paths in such a folder."""
    found = [name for stem in ("queries", "corpus") for name in names if name in (f"{stem}.jsonl", f"{stem}.jsonl.gz")]
    has_judgements = any(PurePosixPath(name).parent.name == "qrels" for name in names)
    return found if has_judgements and len(found) == 2 else []


def _texts(table: Table, wanted: Iterable[str]) -> dict[str, str]:
    if not (table.objects and {"_id", "text"} <= set(table.columns)):
        raise file_error(table.name, 'its rows should have "_id" and "text", as BEIR writes them. Rename its keys.')
    ids = set(wanted)
    return {
        as_cell(record.get("_id")): f"{as_cell(record.get('title'))} {as_cell(record.get('text'))}".strip()
        for _, record in table.objects()
        if as_cell(record.get("_id")) in ids
    }


def with_texts(judgements: Table, queries: Table, corpus: Table) -> Table:
    """Return a row for each query, with the documents that are judged above 0 as its positives."""
    if len(judgements.columns) != 3:
        raise file_error(judgements.name, "it should have the columns query-id, corpus-id and score. Export it again.")
    judged = [(row, [cell.strip() for cell in cells[:3]]) for row, cells in judgements.rows() if any(cells)]
    query_texts = _texts(queries, (cells[0] for _, cells in judged))
    documents = _texts(corpus, (cells[1] for _, cells in judged))
    by_query = defaultdict[str, dict[str, list[str]]](lambda: {"pos": [], "neg": []})
    first_rows = dict[str, int]()
    for row, (query, document, score) in judged:
        if query in query_texts and document in documents and score.removeprefix("-").replace(".", "", 1).isdecimal():
            by_query[query]["pos" if float(score) > 0 else "neg"].append(documents[document])
            first_rows.setdefault(query, row)
        else:
            problem = f"{quoted(query)} is no query, {quoted(document)} no document, or {quoted(score)} no number."
            judgements.faults[row] = file_error(judgements.name, f"{problem} Give the files of one dataset.", row)
    require_few(judgements.faults, len(judged))

    def records() -> Iterator[tuple[int, Any]]:
        return ((first_rows[query], {"query": query_texts[query], **found}) for query, found in by_query.items())

    table = with_records(judgements, records)
    table.facts = {"format": "BEIR"}
    return table
