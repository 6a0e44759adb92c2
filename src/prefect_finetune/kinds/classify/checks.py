"""What would make a classifier's run pointless, or its score misleading."""

from collections.abc import Iterator

from prefect_finetune.data.audit import concern, duplicates_finding
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetInfo

IMBALANCE = 10


def _class_findings(found: Audit, info: DatasetInfo, names: list[str]) -> Iterator[Finding]:
    train = found.classes["train"]
    if present := sorted((count, name) for count, name in zip(train, names, strict=True) if count):
        (least, rarest), (most, commonest) = present[0], present[-1]
        balance = f"Training rows per class run from {least:,} ({quoted(rarest)}) to {most:,} ({quoted(commonest)})."
        remedy = "If the model overlooks the rare ones, set class_weights."
        yield concern("class balance", balance, most > IMBALANCE * least, remedy)
    for split, counts in found.classes.items():
        if absent := [name for name, count in zip(names, counts, strict=True) if not count]:
            effect = "cannot be learned" if split == "train" else "is not scored there"
            yield concern("missing classes", f"{split} has no row of {listed(absent)}, which {effect}.")
    if all(map(all, found.classes.values())):
        yield concern("missing classes", "Every split has every class.", warn=False)
    for split in info.validation:
        unseen = sum(count for count, known in zip(found.classes[split], train, strict=True) if not known)
        if found.varies and unseen > 0.9 * sum(found.classes[split]):
            problem = f"The labels of {split} are not those of train. Spell them alike, or raise max_train_rows."
            yield Finding(check="missing classes", status="failed", message=problem)


def data_findings(found: Audit, info: DatasetInfo) -> Iterator[Finding]:
    if not found.varies:
        problem = (
            "Every training row has the same label, so there is nothing to learn. Add rows, or check label_column."
        )
        yield Finding(check="one class only", status="failed", message=problem)
    if info.labels:
        yield from _class_findings(found, info, info.labels)
    yield duplicates_finding(found, info)
    subject = "1 training text occurs" if found.conflicts == 1 else f"{found.conflicts:,} training texts occur"
    yield concern("conflicting labels", f"{subject} with different labels.", found.conflicts > 0)
