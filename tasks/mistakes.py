"""A scored split in the UI: figures by class, the confusion matrix and the surest mistakes, or a model's answers."""

from collections.abc import Iterator

from prefect_finetune.lineage.markdown import bullets, table
from prefect_finetune.spec.figures import describe_figure
from prefect_finetune.spec.records import Breakdown, Comparison
from prefect_finetune.tasks.curves import confusion_picture
from prefect_finetune.tasks.exhibits import Exhibit

_CLASSES_SHOWN = 200
_ANSWERS_SHOWN = 32
_CHARACTERS_SHOWN = 60


def breakdown_exhibits(split: str, breakdown: Breakdown) -> Iterator[Exhibit]:
    classes = [
        {"#": str(number), "class": name} | {figure: describe_figure(value) for figure, value in figures}
        for number, (name, figures) in enumerate(breakdown.per_class.items(), start=1)
    ]
    if classes:
        more = f"; the first {_CLASSES_SHOWN} of {len(classes):,}" if len(classes) > _CLASSES_SHOWN else ""
        shown = table(classes[:_CLASSES_SHOWN])
        yield Exhibit(key="per-class", description=f"By class, on {split}{more}", kind="markdown", data=shown)
    if breakdown.confusion:
        picture = confusion_picture(breakdown)
        yield Exhibit(
            key="confusion-matrix", description=f"Labels and predictions, on {split}", kind="image", data=picture
        )
    mistakes = [
        {"label": mistake.label, "prediction": mistake.prediction}
        | ({} if mistake.confidence is None else {"confidence": describe_figure(mistake.confidence)})
        | {"text": " || ".join(mistake.texts)}  # last, since the UI does not wrap cells
        for mistake in breakdown.mistakes
    ]
    description = f"The worst mistakes on {split}. Wrong labels often show here first"
    yield Exhibit(key="mistakes", description=description, kind="markdown", data=table(mistakes) or "None.")


def answer_exhibits(split: str, answers: list[Comparison]) -> Iterator[Exhibit]:
    """A table of how each starts, since the UI does not wrap cells, and then the whole texts."""

    def cells(each: Comparison, most: int) -> dict[str, str]:
        texts = {"prompt": each.prompt, "before": each.base_answer, "after": each.answer, "reference": each.reference}
        return {name: text[:most] + "..." * (len(text) > most) for name, text in texts.items() if text is not None}

    if shown := answers[:_ANSWERS_SHOWN]:
        starts = table([{"row": str(each.idx)} | cells(each, _CHARACTERS_SHOWN) for each in shown])
        whole = (f"#### Row {each.idx}\n\n{bullets(cells(each, 1000))}" for each in shown)
        description = f"Answers before and after training, on {split}"
        yield Exhibit(key="answers", description=description, kind="markdown", data="\n\n".join([starts, *whole]))
