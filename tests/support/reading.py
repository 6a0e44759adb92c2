"""Reading a file as the product does, into plain rows."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from prefect_finetune.data.pinning import Access
from prefect_finetune.data.summary import Summary
from prefect_finetune.data.tables import read_rows
from prefect_finetune.sources import pin_data
from prefect_finetune.spec.reading import DataSource


@dataclass
class Read:
    splits: dict
    summary: dict

    @property
    def rows(self):
        return self.splits["train"]

    @property
    def remarks(self):
        return "\n".join(Summary(**self.summary).remarks)


def read(path, **options):
    with tempfile.TemporaryDirectory() as scratch:
        found, _ = pin_data(DataSource.parse({"data": str(path), **options}), Access()).read(Path(scratch))
        names = found.schema.labels

        def named(label):
            if names is None or label is None or found.schema.task == "tokens":
                return label
            return [names[index] for index in label] if isinstance(label, list) else names[label]

        splits = {s: [(*texts, named(label)) for *texts, label, _ in read_rows(f)] for s, f in found.files.items()}
        return Read(splits, found.summary.as_json())
