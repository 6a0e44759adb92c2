"""`inspect`: how a file is read."""

from typing import Any

from prefect_finetune.cli.output import Output
from prefect_finetune.client.inspection import summarise
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import describe_rows, listed, quoted
from prefect_finetune.spec.reading import DataSource

_LABELS_SHOWN = 30
_DIALECT = ("format", "sheet", "encoding", "separator", "quote")


def _example_row(example: dict[str, Any], label_title: str) -> dict[str, str]:
    given = {label_title if name == "label" else name: value for name, value in example.items() if name != "texts"}
    cells = {name: quoted(value, 60) if isinstance(value, str) else str(value) for name, value in given.items()}
    return {"first rows": " | ".join(quoted(text, 60) for text in example["texts"][-2:])} | cells


def inspect_data(name: str, values: dict[str, Any], output: Output) -> None:
    found = summarise(DataSource.parse(values | {"data": name}))
    kind = found.kind
    summary = found.summary
    output.partial = found.as_json()
    facts = {key.title(): text for key, text in summary.as_json().items() if key in _DIALECT}
    if summary.header is not None:
        facts["Header"] = f"row {summary.first_row}" if summary.header else "none"
    splits = describe_rows(summary.splits)
    text_title, label_title = kind.column_titles
    facts |= {
        "Columns": listed(summary.columns, 30),
        text_title: listed(summary.text_columns),
        label_title: quoted(summary.label_column, 200),
        "Kind": summary.kind,
        "Rows": f"{summary.rows:,}" + (f" ({splits})" if len(summary.splits) > 1 else ""),
        "Skipped": f"{summary.skipped:,}",
    }
    output.facts(facts)
    labels = sorted(summary.labels.items(), key=lambda item: -item[1])
    examples = [
        _example_row(example | {"label": kind.describe_label(example["label"])}, label_title.lower())
        for example in found.examples
    ]
    commonest = [{"label": label, "count": f"{count:,}"} for label, count in labels[:_LABELS_SHOWN]]
    for table in filter(None, [commonest, examples]):
        output.line()
        output.table(table)
    if len(labels) > _LABELS_SHOWN:
        output.line(f"\n{len(labels) - _LABELS_SHOWN:,} rarer labels are not shown; --json has all.")
    output.warn(summary.remarks)
    if len(labels) == 1 and summary.kind in ("binary", "multiclass"):
        raise InputError(
            f"{name}: every row has the label {quoted(labels[0][0])}, and one class only gives nothing to learn. "
            "Add rows of other classes, or check label_column."
        )
    output.result(output.partial)
