"""The parameters that say where rows come from and how to read them. All are in the download's key."""

import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from prefect_finetune.kinds import data_kinds, with_each_kinds
from prefect_finetune.spec.fields import Group, Names, Text

GlueTask = Literal["cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli"]
GLUE_DATA = "nyu-mll/glue"
USUAL_GLUE_TASK: GlueTask = "mrpc"
SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}


def _separator(value: Any) -> Any:
    value = (SEPARATORS | {"\\t": "\t"}).get(str(value).lower(), value)
    if not isinstance(value, str) or len(value) != 1 or value in '"\r\n':
        raise ValueError(f"give one character, or one of {', '.join(SEPARATORS)}")
    return value


def _quote(value: Any) -> Any:
    value = {"double": '"', "single": "'", "none": "none"}.get(str(value).lower(), value)
    if value != "none" and (not isinstance(value, str) or len(value) != 1 or value.isspace() or value in ",;|"):
        raise ValueError("give double, single, none, or one character")
    return value


def _encoding(value: str) -> str:
    try:
        "".encode(value)
        return codecs.lookup(value).name
    except LookupError:
        raise ValueError("it is not an encoding. Give one such as utf-8, cp1252 or shift_jis") from None


def _function(value: str) -> str:
    file, _, name = value.strip().rpartition(":")
    if not (file and name.isidentifier()):
        raise ValueError("give a file and a function in it, as in convert.py:to_row")
    return value.strip()


Separator = Annotated[str, BeforeValidator(_separator)]
Data = Annotated[
    Text,
    Field(
        description="Read the rows from a file or folder, an s3, gs, az or https URI, a Hub id, sql://BLOCK, or a "
        "stored dataset as @TAG."
    ),
]


class Location(Group):
    data: Data = GLUE_DATA
    data_revision: Text | None = Field(
        None, description="Use this branch, tag or commit of a Hub dataset. The default is its newest commit."
    )


class Subset(Group):
    subset: Text | None = Field(None, description="Choose this configuration of a Hub dataset that has several.")
    query: Text | None = Field(
        None,
        description="Run this SQL query, when data is sql:// followed by the name of a SQLAlchemy Connector block.",
    )


class SplitColumns(Group):
    group_column: Text | None = Field(
        None,
        description="Rows with the same value in this column, such as one customer's, are held out together.",
    )
    time_column: Text | None = Field(None, description="Hold out the newest rows, by this column's dates or numbers.")


class Splitting(SplitColumns, Subset):
    validation_data: Text | None = Field(
        None,
        description="Score the model on these rows. By default, the validation split of data is used, or some rows "
        "are held out.",
    )
    validation_fraction: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Hold out this share of the rows if there is no validation data. The default is 0.1.",
    )
    split_seed: int | None = Field(
        None, ge=0, lt=2**32, description="This seed chooses the rows that are held out. The default is 0."
    )
    split_by: Literal["content", "order"] | None = Field(
        None,
        description="With content, a row stays in its split however the file is sorted or grown. With order, each "
        "class gives its exact share. The default is content.",
    )


class Columns(Group):
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Read the text from this column or pair of columns, by name or by position from 1. They are "
        "detected from the file unless you set them.",
    )
    label_column: Text | None = Field(
        None,
        description="Read the labels from this column, or from several 0/1 columns. It is detected from the file "
        "unless you set it.",
    )
    kind: Literal[*data_kinds()] | None = Field(  # type: ignore[valid-type]
        None,
        description="Treat the data as this kind of task. It is detected from the columns and the labels unless you "
        "set it.",
    )
    label_separator: Separator | None = Field(
        None, description="This character separates the labels of a row that has several."
    )
    decimal: Literal["point", "comma"] | None = Field(
        None, description="Regression targets use this decimal mark. It is detected from the file unless you set it."
    )


class Dialect(Group):
    encoding: Annotated[Text, AfterValidator(_encoding)] | None = Field(
        None, description="Read the file in this encoding, such as cp1250. UTF-8, UTF-16 and Windows-1252 are detected."
    )
    separator: Separator | None = Field(
        None,
        description="Cells are separated by comma, semicolon, tab, pipe or another character. It is detected from "
        "the file unless you set it.",
    )
    quote: Annotated[str, BeforeValidator(_quote)] | None = Field(
        None,
        description="Cells are quoted with double, single or another character, or none if quotes are part of the "
        "text. It is detected from the file unless you set it.",
    )
    header: bool | None = Field(
        None, description="Say whether the first row names the columns. It is detected from the file unless you set it."
    )
    skip_rows: int | None = Field(None, ge=0, description="Ignore this many rows above the table.")
    sheet: Text | None = Field(None, description="Read this sheet of a workbook that has several.")
    transform: Annotated[Text, AfterValidator(_function)] | None = Field(
        None,
        description="Pass each record through this Python function, given as FILE.py:FUNCTION. It returns a record "
        "in a known layout, a list of them, or None.",
    )


@with_each_kinds(lambda parts: parts.reading)
class _KindsReading(Group):
    pass


class Reading(Dialect, _KindsReading, Columns, SplitColumns):
    """Whatever is unset is worked out from the file."""


class OwnSource(Reading, Splitting, Location):
    data: Data = Field(...)


class ExamplesSource(Dialect, Splitting, Location):
    """Rows of a text and what a model should give for it. A form may describe the two columns in its own words."""

    data: Data = Field(...)
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Join these columns to make the prompt. They are detected from the file unless you set them.",
    )
    label_column: Text | None = Field(
        None, description="Read the answers from this column. It is detected from the file unless you set it."
    )


class PredictSource(Dialect, Subset, Location):
    data: Data = Field(...)
    text_columns: Names | None = Field(
        None, min_length=1, description="The model reads these columns, given by name or by position from 1."
    )


class DataSource(Reading, Splitting, Location):
    task: GlueTask | None = Field(
        None, description="Apply the labels and metrics of this GLUE task. The default is mrpc for GLUE's own data."
    )

    @property
    def wants_texts(self) -> bool:
        """Whether a language model is to learn from it."""
        return self.kind == "instruct"
