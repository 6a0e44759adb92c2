"""How today's classes differ from those that a stored model has learned."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.spec.references import DatasetInfo, plain_label
from prefect_finetune.store import Artifact, Store


@dataclass(frozen=True)
class LabelChanges:
    added: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)

    def today(self, label: str) -> str | None:
        """Return today's name for one of the model's answers, or None if that class is dropped."""
        names = self.renamed | dict.fromkeys(self.dropped)
        return next((new for old, new in names.items() if plain_label(old) == plain_label(label)), label)

    def __str__(self) -> str:
        renames = ", ".join(f"{quoted(old)} to {quoted(new)}" for old, new in self.renamed.items())
        parts = {"added": listed(self.added), "dropped": listed(self.dropped), "renamed": renames}
        return "; ".join(f"{change} {names}" for change, names in parts.items() if names)


def _labels_of(store: Store, model: Artifact) -> list[str]:
    trained_on = store.peek(f"datasets/{model.as_model.dataset}")
    return (trained_on and trained_on.as_dataset.info.labels) or []


def lacks_labels(store: Store, model: Artifact, info: DatasetInfo) -> bool:
    known = set(map(plain_label, _labels_of(store, model)))
    return bool(known) and not known.issuperset(map(plain_label, info.labels or ()))


def label_changes(
    store: Store, model: Artifact, info: DatasetInfo, renamed_labels: Mapping[str, str] | None = None
) -> LabelChanges:
    """A rename that the model has already followed is passed over, so it can stay in a schedule."""
    old_labels = _labels_of(store, model)
    if not (old_labels and info.labels):
        return LabelChanges()
    before = {plain_label(name): name for name in old_labels}
    now = {plain_label(name): name for name in info.labels}

    renamed = {}
    for old, new in (renamed_labels or {}).items():
        if plain_label(old) in before and plain_label(new) in now:
            renamed[before[plain_label(old)]] = now[plain_label(new)]
        elif plain_label(old) in before:
            raise InputError(f"renamed_labels: the data has no class {quoted(new)}. {suggest(new, info.labels[:100])}")
        elif plain_label(new) not in before:
            problem = f"renamed_labels: the tag's current model has no class {quoted(old)}."
            raise InputError(f"{problem} {suggest(old, old_labels[:100])}")
    known = {plain_label(renamed.get(name, name)) for name in old_labels}
    if known.isdisjoint(now):  # it does another job, and any model would beat it at this one
        raise InputError(
            f"promote: the tag's current model cannot be scored on these rows: it knows only {listed(old_labels)}. "
            "If those have new names, set renamed_labels. To replace it untested, train with tag in place of promote."
        )
    return LabelChanges(
        added=[name for name in info.labels if plain_label(name) not in known],
        dropped=[name for name in old_labels if name not in renamed and plain_label(name) not in now],
        renamed=renamed,
    )
