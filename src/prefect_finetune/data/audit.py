"""Counting what makes a score misleading or a run pointless, and saying what the counts mean."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from prefect_finetune.data.parquet import read_rows
from prefect_finetune.data.reader.table import listed, quoted
from prefect_finetune.data.tables import fingerprints
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.spec.workload import Workload

_IMBALANCE = 10


def audit(folder: Path, info: DatasetInfo) -> Audit:
    classes = {}
    for split in (name for name, size in info.splits.items() if size.labelled and info.labels):
        labels = (label for (label,) in read_rows(folder / f"{split}.parquet", ["label"]) if label is not None)
        counts = Counter(each for label in labels for each in (label if info.multi_label else [label]))
        classes[split] = [counts[index] for index in range(len(info.labels or ()))]
    if "train" not in info.splits:
        return Audit(classes=classes)

    train = folder / "train.parquet"
    prints = fingerprints(train, info.text_columns)
    hashed = info.multi_label or info.is_chat
    values = (hash(tuple(label)) % 2**52 if hashed else label for (label,) in read_rows(train, ["label"]))
    codes = np.fromiter(values, dtype=np.float64)
    order = np.lexsort((codes, prints))
    prints, codes = prints[order], codes[order]
    repeats = prints[1:] == prints[:-1]
    overlap = {}
    for split in (name for name in info.held_out if info.splits[name].labelled):
        own = fingerprints(folder / f"{split}.parquet", info.text_columns)
        overlap[split] = int((prints[np.searchsorted(prints, own).clip(max=len(prints) - 1)] == own).sum())
    return Audit(
        classes=classes,
        varies=bool((codes != codes[0]).any()),
        duplicates=int(repeats.sum()),
        conflicts=len(np.unique(prints[1:][repeats & (codes[1:] != codes[:-1])])),
        overlap=overlap,
    )


def _finding(check: str, status: Literal["ok", "warning", "failed"], message: str) -> Finding:
    return Finding(check=check, status=status, message=message)


def _share(count: int, total: int) -> str:
    return f"{count:,} of {total:,} ({count / total:.1%})"


def _class_findings(found: Audit, info: DatasetInfo, names: list[str]) -> Iterator[Finding]:
    train = found.classes["train"]
    present = sorted((count, name) for count, name in zip(train, names, strict=True) if count)
    if present:
        (least, rarest), (most, commonest) = present[0], present[-1]
        balance = f"Training rows per class run from {least:,} ({quoted(rarest)}) to {most:,} ({quoted(commonest)})."
        uneven = most > _IMBALANCE * least
        yield _finding(
            "class balance", "warning" if uneven else "ok", balance + " Accuracy will flatter the model." * uneven
        )
    gaps = [
        (split, [n for n, c in zip(names, counts, strict=True) if not c]) for split, counts in found.classes.items()
    ]
    for split, absent in gaps:
        if absent:
            effect = "cannot be learned" if split == "train" else "is not scored there"
            yield _finding("missing classes", "warning", f"{split} has no row of {listed(absent)}, which {effect}.")
    if not any(absent for _, absent in gaps):
        yield _finding("missing classes", "ok", "Every split has every class.")
    for split in info.validation:
        unseen = sum(count for count, known in zip(found.classes[split], train, strict=True) if not known)
        if found.varies and unseen > 0.9 * sum(found.classes[split]):
            problem = f"The labels of {split} are not those of train. Spell them alike, or raise max_train_rows."
            yield _finding("missing classes", "failed", problem)


def data_findings(found: Audit, info: DatasetInfo) -> Iterator[Finding]:
    """For a run that trains."""
    rows = info.splits["train"].rows
    if not found.varies and not info.is_chat:
        problem = (
            "Every training row has the same label, so there is nothing to learn. Add rows, or check label_column."
        )
        yield _finding("one class only", "failed", problem)
    if info.labels:
        yield from _class_findings(found, info, info.labels)
    message = f"{_share(found.duplicates, rows)} training rows repeat an earlier text."
    yield _finding("duplicates", "warning" if found.duplicates else "ok", message)
    subject = "1 training text occurs" if found.conflicts == 1 else f"{found.conflicts:,} training texts occur"
    message = f"{subject} with different labels."
    if not info.is_chat:  # a question may well have several good answers
        yield _finding("conflicting labels", "warning" if found.conflicts else "ok", message)
    for split, count in found.overlap.items():
        message = f"{_share(count, info.splits[split].rows)} rows of {split} are also training rows."
        yield _finding("overlap", "warning" if count else "ok", message + " The score will be too high." * bool(count))


def length_findings(workload: Workload, info: DatasetInfo) -> Iterator[Finding]:
    total, length = sum(split.rows for split in info.splits.values()), f"{workload.max_length:,} tokens"
    count, left_out = sum(workload.cut.values()), sum(workload.left_out.values())
    if not info.is_chat or any(split.labelled for split in info.splits.values()):
        message, many = f"{_share(count, total)} rows are cut at {length}.", count > 0.01 * total
        yield _finding("length", "warning" if many else "ok", message + " Raise max_length to keep more." * many)
    if left_out:
        splits = ", ".join(f"{rows:,} of {split}" for split, rows in workload.left_out.items())
        message = f"{_share(left_out, total)} rows leave no room for an answer within {length}, and are left out"
        yield _finding("no room for an answer", "warning", f"{message} ({splits}).")
