"""`inspect`: how a file is read."""

import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from prefect_finetune.cli.output import Output
from prefect_finetune.data.account import Gathered, remarks
from prefect_finetune.data.locations import Access
from prefect_finetune.data.parquet import read_rows
from prefect_finetune.data.reader.table import listed, quoted
from prefect_finetune.data.sources import pin_data
from prefect_finetune.errors import InputError
from prefect_finetune.spec.reading import DataSource

_EXAMPLES = 3
_LABELS_SHOWN = 30
_DIALECT = ("format", "sheet", "encoding", "separator", "quote")


def _examples(rows: Gathered) -> list[dict[str, Any]]:
    def named(label: Any) -> Any:
        if (names := rows.objective.labels) is None or label is None:
            return label
        return [names[index] for index in label] if isinstance(label, list) else names[label]

    def shown(texts: list[str]) -> list[str]:
        return [message["content"] for message in json.loads(texts[0])] if rows.objective.is_chat else texts

    first = read_rows(next(iter(rows.files.values())))
    return [{"texts": shown(texts), "label": named(label)} for *texts, label, _ in islice(first, _EXAMPLES)]


def inspect_data(name: str, values: dict[str, Any], output: Output) -> None:
    source = DataSource.parse(values | {"data": name})
    if not name.startswith("s3://") and not Path(name).expanduser().exists():
        raise InputError(f"There is no file or folder at {name}. Check the path.")
    with tempfile.TemporaryDirectory() as scratch:
        rows, _ = pin_data(source, Access()).read(Path(scratch))
        account = output.partial = rows.account | {"examples": _examples(rows)}

    facts = {key.title(): account[key] for key in _DIALECT if key in account}
    if "header" in account:
        facts["Header"] = f"row {account['first_row']}" if account["header"] else "none"
    splits = ", ".join(f"{count:,} {split}" for split, count in account["splits"].items())
    chat = rows.objective.is_chat
    facts |= {
        "Columns": listed(account["columns"], 30),
        "Prompt" if chat else "Text": listed(account["text_columns"]),
        "Answer" if chat else "Label": quoted(account["label_column"], 200),
        "Kind": account["kind"],
        "Rows": f"{account['rows']:,}" + f" ({splits})" * (len(account["splits"]) > 1),
        "Skipped": f"{account['skipped']:,}",
    }
    output.facts(facts)
    labels = sorted(account["labels"].items(), key=lambda item: -item[1])
    examples = [
        {"first rows": " | ".join(quoted(text, 60) for text in row["texts"][-2:])}
        | ({"answer": quoted(row["label"], 60)} if chat else {"label": str(row["label"])})
        for row in account["examples"]
    ]
    for table in filter(None, [[{"label": k, "rows": f"{n:,}"} for k, n in labels[:_LABELS_SHOWN]], examples]):
        output.line()
        output.table(table)
    if len(labels) > _LABELS_SHOWN:
        output.line(f"\n{len(labels) - _LABELS_SHOWN:,} rarer labels are not shown; --json has all.")
    for remark in remarks(account):
        output.aside(f"Warning: {remark}")
    if len(labels) == 1 and account["kind"] != "multilabel":
        raise InputError(
            f"{name}: every row has the label {quoted(labels[0][0])}, and one class only gives nothing to learn. "
            "Add rows of other classes, or check label_column."
        )
    output.result(account)
