"""What a finished run leaves for people: names and notes in the store, artifacts in the UI, a page, and its result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from prefect.runtime import flow_run

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.outputs import Destination
from prefect_finetune.lineage.account import intervals_of
from prefect_finetune.lineage.card import CARD, model_card
from prefect_finetune.lineage.markdown import bullets, table
from prefect_finetune.lineage.notes import Origin, add_notes, remembered
from prefect_finetune.spec.names import short_name
from prefect_finetune.spec.orders import Order, Results
from prefect_finetune.spec.plans import Spend
from prefect_finetune.spec.records import Breakdown, Comparison, History
from prefect_finetune.spec.references import (
    ANSWERS_FILE,
    BREAKDOWN_FILE,
    TRAINING_FILE,
    DatasetRef,
    EvaluationRef,
    ModelRef,
)
from prefect_finetune.store import Artifact
from prefect_finetune.store.artifacts import read_json
from prefect_finetune.store.index import name_run, report_path
from prefect_finetune.store.tags import set_tag
from prefect_finetune.tasks.curves import loss_curve
from prefect_finetune.tasks.exhibits import Exhibit, page, publish
from prefect_finetune.tasks.mistakes import answer_exhibits, breakdown_exhibits
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.predict import deliver
from prefect_finetune.tasks.summary import facts, headline, main_rows, score_rows


def note_lineage(order: Order, results: Results, spend: Spend, store: FinetuneStore) -> None:
    """Keep what a model cost and scored beside it, and its card in its folder."""
    model, evaluation = results.model, results.evaluation
    if not evaluation or not (model or order.model.kind == "stored"):
        return
    origin = Origin(
        run=flow_run.name,
        run_id=flow_run.id,
        spend=spend if model and not model.cached else None,
        trust_remote_code=order.model.trust_remote_code,
    )
    path, opened = f"models/{model.id if model else order.model.version}", store.opened
    if add_notes(opened, path, origin if model else None, evaluation.id):
        intervals_of(opened, opened.load(f"evaluations/{evaluation.id}"))
        opened.backend.write(f"{path}/{CARD}", model_card(opened, opened.load(path)).encode())


def _run_names() -> set[str]:
    """`prefect deployment run` prints the short one."""
    return {str(flow_run.name), short_name(str(flow_run.name))}


@dataclass
class Report:
    store: FinetuneStore
    result: dict[str, Any] = field(default_factory=lambda: {"run": flow_run.name})
    exhibits: list[Exhibit] = field(default_factory=list)

    def name(self, path: str, tag: str | None) -> None:
        """Let the run's name, and its tag, stand for its main output."""
        for name in _run_names():
            name_run(self.store.opened, name, path)
        if not path.startswith("models/"):
            add_notes(self.store.opened, path, Origin(run=flow_run.name, run_id=flow_run.id))
        if tag:
            self.result["tag"] = tag
            if (before := set_tag(self.store.opened, tag, path, flow_run.name)) not in (None, path):
                say(f"The tag {tag} has moved from {before} to {path}.")

    def add_dataset(self, dataset: DatasetRef) -> None:
        rows = {name: split.rows for name, split in dataset.info.splits.items()}
        self.result["dataset"] = dataset.brief() | {"task": dataset.info.task, "rows": rows}

    def _add_drawn(self, artifact: Artifact, draw: Callable[[], Iterable[Exhibit]]) -> None:
        """Drawing takes longer than all else in a cached run."""
        kept = remembered(self.store.opened, artifact.path, "exhibits", lambda: [each.model_dump() for each in draw()])
        self.exhibits += map(Exhibit.model_validate, kept)

    def _add_model(self, model: ModelRef) -> None:
        artifact = self.store.opened.load(f"models/{model.id}")

        def draw() -> Iterable[Exhibit]:
            curve = loss_curve(History.model_validate(read_json(self.store.opened, artifact, TRAINING_FILE)["history"]))
            yield Exhibit(key="loss-curve", description=f"Loss of model {model.id}", kind="image", data=curve)

        self.result |= {"model": model.brief(), "training": model.training.model_dump()}
        self._add_drawn(artifact, draw)

    def _add_evaluation(self, evaluation: EvaluationRef, chat: bool) -> None:
        store = self.store.opened
        artifact = store.load(f"evaluations/{evaluation.id}")
        splits = read_json(store, artifact, ANSWERS_FILE if chat else BREAKDOWN_FILE)

        def draw() -> Iterable[Exhibit]:
            for split, rows in list(splits.items())[:1]:
                if chat:
                    yield from answer_exhibits(split, list(map(Comparison.model_validate, rows)))
                else:
                    yield from breakdown_exhibits(split, Breakdown.model_validate(rows))

        self.result |= {
            "evaluation": evaluation.brief() | {"rows": evaluation.predictions, "precision": evaluation.precision},
            "metrics": evaluation.metrics,
            "intervals": intervals_of(store, artifact),
            "baseline": evaluation.baseline,
        }
        if not chat:
            self.result["per_class"] = {split: breakdown["per_class"] for split, breakdown in splits.items()}
        self._add_drawn(artifact, draw)
        if rows := score_rows(self.result):
            beside = "the base model" if chat else "always giving the most common training label, or the mean"
            self.exhibits.insert(
                0, Exhibit(key="metrics", description=f"Scores, beside {beside}", kind="table", data=rows)
            )

    def add_results(self, order: Order, results: Results, tag: str | None, output: Destination | None) -> None:
        model, evaluation, predictions = results.model, results.evaluation, results.predictions
        made = {"models": model, "predictions": predictions, "evaluations": evaluation}
        self.add_dataset(order.dataset)
        self.name(next(f"{folder}/{each.id}" for folder, each in made.items() if each), tag)
        role = "base_model" if model else "used_model" if predictions else "scored_model"
        self.result[role] = {"name": order.model.name, "version": order.model.version}
        if model:
            self._add_model(model)
        if evaluation:
            self._add_evaluation(evaluation, order.dataset.info.is_chat)
        if predictions:
            if output:
                deliver(predictions, output, self.store)
            self.result["predictions"] = predictions.model_dump() | {"output": output and output.place}

    def finish(self) -> dict[str, Any]:
        name, store = str(flow_run.name), self.store.opened
        self.result |= {"report": f"{store.uri}/{report_path(name)}", "headline": headline(self.result)}
        text = bullets(facts(self.result))
        summary = Exhibit(key="summary", description=self.result["headline"], kind="markdown", data=text)
        html = page(name, [summary, *self.exhibits]).encode(errors="replace")
        for each in _run_names():
            store.backend.write(report_path(each), html)
        for exhibit in reversed(self.exhibits):  # the UI shows the newest first
            publish(exhibit)
        # The UI gives each artifact a page, so the one that is opened first has the scores too.
        publish(summary.model_copy(update={"data": f"{table(main_rows(self.result))}\n\n{text}".strip()}))
        return self.result
