"""A scored split in the UI: figures by class, the confusion matrix and the surest mistakes, or a model's answers."""

from prefect.artifacts import create_image_artifact, create_markdown_artifact

from prefect_finetune.spec.references import Breakdown, Comparison, describe_figure
from prefect_finetune.tasks.curves import confusion_picture
from prefect_finetune.tasks.markdown import bullets, table

_CLASSES_SHOWN = 200
_ANSWERS_SHOWN = 32
_CHARACTERS_SHOWN = 60


def publish_breakdown(split: str, breakdown: Breakdown) -> None:
    classes = [
        {"#": str(number), "class": name} | {figure: describe_figure(value) for figure, value in figures}
        for number, (name, figures) in enumerate(breakdown.per_class.items(), start=1)
    ]
    if classes:
        more = f"; the first {_CLASSES_SHOWN} of {len(classes):,}" if len(classes) > _CLASSES_SHOWN else ""
        create_markdown_artifact(
            table(classes[:_CLASSES_SHOWN]), key="per-class", description=f"By class, on {split}{more}"
        )
    if breakdown.confusion:
        create_image_artifact(confusion_picture(breakdown), key="confusion-matrix", description=f"Rows of {split}")
    mistakes = [
        {"label": mistake.label, "prediction": mistake.prediction}
        | ({} if mistake.confidence is None else {"confidence": describe_figure(mistake.confidence)})
        | {"text": " || ".join(mistake.texts)}  # last, since the UI does not wrap cells
        for mistake in breakdown.mistakes
    ]
    description = f"The worst mistakes on {split}. Wrong labels often show here first"
    create_markdown_artifact(table(mistakes) or "None.", key="mistakes", description=description)


def publish_answers(split: str, answers: list[Comparison]) -> None:
    """A table of how each starts, since the UI does not wrap cells, and then the whole texts."""

    def cells(each: Comparison, most: int) -> dict[str, str]:
        texts = {"prompt": each.prompt, "before": each.base_answer, "after": each.answer, "reference": each.reference}
        return {name: text[:most] + "..." * (len(text) > most) for name, text in texts.items() if text is not None}

    if shown := answers[:_ANSWERS_SHOWN]:
        starts = table([{"row": str(each.idx)} | cells(each, _CHARACTERS_SHOWN) for each in shown])
        whole = (f"#### Row {each.idx}\n\n{bullets(cells(each, 1000))}" for each in shown)
        description = f"Answers to rows of {split}, before and after training"
        create_markdown_artifact("\n\n".join([starts, *whole]), key="answers", description=description)
