"""Matching a model's outputs to a dataset's labels by name, never by position."""

from prefect_finetune.errors import InputError
from prefect_finetune.spec.references import plain_label


def match(model_labels: list[str], data_labels: list[str] | None) -> list[int] | None:
    """For each of the data's labels, the model's output of that name. None if the two sets differ."""
    if data_labels is None:
        return [0] if len(model_labels) == 1 else None
    for spelling in (str, plain_label):
        outputs = [spelling(name) for name in model_labels]
        wanted = [spelling(name) for name in data_labels]
        if sorted(outputs) == sorted(wanted) and len(set(wanted)) == len(wanted):
            return [outputs.index(name) for name in wanted]
    return None


def widen(data_labels: list[str], model_labels: list[str]) -> list[str]:
    """The data's labels and then the model's others, if the model knows all of the data's."""
    known, wanted = set(map(plain_label, model_labels)), set(map(plain_label, data_labels))
    return data_labels + [name for name in model_labels if wanted <= known and plain_label(name) not in wanted]


def match_partly(model_labels: list[str], data_labels: list[str]) -> tuple[list[str], list[int]]:
    """Return the data's labels and then the model's others, and the output of each.

    A label that the model lacks gets the place after its last output.
    """
    places = {plain_label(name): place for place, name in enumerate(model_labels)}
    lacking = len(model_labels)
    outputs = [
        model_labels.index(name) if name in model_labels else places.get(plain_label(name), lacking)
        for name in data_labels
    ]
    others = [place for place in range(lacking) if place not in outputs]
    return data_labels + [model_labels[place] for place in others], outputs + others


def require_match(
    model: str, own: list[str] | None, given: list[str] | None, data_labels: list[str] | None
) -> list[int]:
    """The match for scoring a model as it is. `given` stands in for the model's `own` names."""
    if own is None:
        raise InputError(f'model: "{model}" has no classification head to score. Fine-tune it first.')
    if len(own) != len(data_labels or [0]):
        raise InputError(
            f'model: "{model}" has {len(own)} outputs ({", ".join(own)}) and the task needs '
            f"{len(data_labels or [0])}. Choose a model that was trained for this task."
        )
    outputs = match(given or own, data_labels)
    if outputs is None:
        name, names = ("model_labels", given) if given else (f'model: the labels of "{model}"', own)
        raise InputError(
            f"{name} ({', '.join(names)}) are not the data's ({', '.join(data_labels or ['a score'])}). "
            "Set model_labels to the data's names, in the order of the model's outputs."
        )
    return outputs
