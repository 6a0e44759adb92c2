"""Stored models and scores made up without training, for tests of what reads them."""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.lineage.notes import add_notes
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import DatasetInfo, Training

LABELS = ["no", "yes"]
TRAINING = Training(
    steps=1,
    world_size=1,
    device="cpu",
    device_name="CPU process",
    strategy="single",
    precision="fp32",
    emulated=False,
    seconds=1,
    resumed_from_step=None,
    max_length=128,
)


class Shelf:
    def __init__(self, store):
        self.store = store
        self.evaluations = {}

    def publish(self, kind, contents, details, path=None):
        with tempfile.TemporaryDirectory() as folder:
            files = {name: Path(folder, str(number)) for number, name in enumerate(contents)}
            for name, content in contents.items():
                if isinstance(content, dict):
                    pq.write_table(pa.table(content), files[name])
                else:
                    files[name].write_text(content)
            return self.store.publish(kind, files, details, path)

    def dataset(self, train=range(1000, 1011), validation=range(200)):
        """A row's text is its number, and its label whether that is odd."""
        splits = {"train": list(train), "validation": list(validation)}
        sizes = {name: {"rows": len(rows), "labelled": len(rows)} for name, rows in splits.items()}
        info = DatasetInfo(task="text", text_columns=["text"], labels=LABELS, metrics=["accuracy", "f1"], splits=sizes)
        tables = {
            f"{name}.parquet": {"text": list(map(str, rows)), "label": [row % 2 for row in rows], "idx": rows}
            for name, rows in splits.items()
        }
        return self.publish("dataset", tables, {"info": info.model_dump(), "source": "made up"})

    def model(self, name, dataset, **details):
        origin = {"dataset": dataset.id, "task": "text", "base_model": "0" * 40, "base_model_name": "some/base"}
        origin |= {"recipe": Recipe().model_dump(), "training": TRAINING.model_dump(), "packages": {}, "flow_run": name}
        return self.publish("model", {"model.safetensors": name, "config.json": "{}"}, origin | details)

    def score(self, model, dataset, right):
        """The model gets the first `right` rows right, and the others wrong."""
        with tempfile.TemporaryDirectory() as folder:
            rows = pq.read_table(self.store.fetch(dataset, Path(folder)) / "validation.parquet").to_pydict()
        guesses = [LABELS[label ^ (place >= right)] for place, label in enumerate(rows["label"])]
        table = rows | {"label": [LABELS[label] for label in rows["label"]], "prediction": guesses}
        figures = {"rows": len(guesses), "accuracy": right / len(guesses)}
        details = {"dataset": dataset.id, "model": model.id, "metrics": {"validation": figures}, "baseline": {}}
        details |= {"task": "text", "predictions": {"validation": len(guesses)}, "precision": "fp32"}
        files = {"predictions/validation.parquet": table, "metrics.json": json.dumps(details)}
        self.evaluations[model.id] = self.publish("evaluation", files, details)
        add_notes(self.store, model.path, evaluation=self.evaluations[model.id].id)
        return model

    def scored(self, name, dataset, right, **details):
        return self.score(self.model(name, dataset, **details), dataset, right)
