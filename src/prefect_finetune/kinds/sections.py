"""Parts of a report that several kinds of training have."""

from prefect_finetune.formatting import bullets, shorten, table
from prefect_finetune.spec.records import Section


def texts_section(key: str, description: str, rows: dict[int, dict[str, str]]) -> Section:
    """Show how each row's texts start in a table, since the UI does not wrap cells, and then show them whole."""

    def cells(texts: dict[str, str], most: int) -> dict[str, str]:
        return {name: shorten(text, most) for name, text in texts.items()}

    starts = table([{"row": str(number)} | cells(texts, 60) for number, texts in rows.items()])
    whole = (f"#### Row {number}\n\n{bullets(cells(texts, 1000))}" for number, texts in rows.items())
    text = "\n\n".join([starts, *whole])
    return Section(key=key, description=description, kind="markdown", data=text, holds_rows=True)
