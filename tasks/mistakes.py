"""A scored split in the UI: figures by class, the confusion matrix, and the surest mistakes."""

from prefect.artifacts import create_image_artifact, create_markdown_artifact

from prefect_finetune.spec.references import Breakdown, describe_figure
from prefect_finetune.tasks.curves import confusion_picture
from prefect_finetune.tasks.markdown import table

_CLASSES_SHOWN = 200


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
