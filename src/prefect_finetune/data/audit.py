"""Counting what makes a score misleading or a run pointless, and saying what the counts mean."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from prefect_finetune.data.families import Prints, fingerprint
from prefect_finetune.data.tables import read_rows
from prefect_finetune.formatting import counted
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.records import Audit
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.spec.workload import Workload

LEFT_OUT = "trained rows"
"""The check that says how many rows count in no score."""


def fingerprints(file: Path, columns: list[str]) -> Prints:
    return np.fromiter(map(fingerprint, read_rows(file, columns)), dtype=np.uint64)


def audit(folder: Path, info: DatasetInfo, classes_of: Callable[[DatasetInfo, Any], list[int]]) -> Audit:
    classes = {}
    for split, size in info.splits.items():
        if not (size.labelled and info.labels):
            continue
        labels = (label for (label,) in read_rows(folder / f"{split}.parquet", ["label"]) if label is not None)
        counts = Counter(each for label in labels for each in classes_of(info, label))
        classes[split] = [counts[index] for index in range(len(info.labels))]
    if "train" not in info.splits:
        return Audit(classes=classes)

    train = folder / "train.parquet"
    prints = fingerprints(train, info.text_columns)
    labels = (label for (label,) in read_rows(train, ["label"]))
    values = (label if isinstance(label, int | float) else hash(repr(label)) % 2**52 for label in labels)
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


def concern(check: str, message: str, warn: bool = True, remedy: str = "") -> Finding:
    """Return a warning, or that all is well. Only a warning gets the `remedy`."""
    if warn:
        return Finding(check=check, status="warning", message=f"{message} {remedy}".rstrip())
    return Finding(check=check, status="ok", message=message)


def _share(count: int, total: int) -> str:
    return f"{count:,} of {total:,} ({count / total:.1%})"


def duplicates_finding(found: Audit, info: DatasetInfo) -> Finding:
    message = f"{_share(found.duplicates, info.splits['train'].rows)} training rows repeat an earlier text."
    return concern("duplicates", message, found.duplicates > 0)


def overlap_findings(found: Audit, info: DatasetInfo) -> Iterator[Finding]:
    for split, count in found.overlap.items():
        message = f"{_share(count, info.splits[split].rows)} rows of {split} are also training rows."
        yield concern("overlap", message, count > 0, "They are scored, since the benchmark is published so.")


def trained_rows_finding(left_out: dict[str, int]) -> Finding:
    if not left_out:
        return concern(LEFT_OUT, "No scored row had to be left out.", warn=False)
    rows = " and ".join(f"{counted(count, 'row')} of {split}" for split, count in left_out.items())
    return concern(LEFT_OUT, f"Left out of every score, as training rows or near copies of them: {rows}.")


def cut_finding(workload: Workload, info: DatasetInfo) -> Finding:
    count = sum(workload.cut.values())
    message = f"{_share(count, info.rows)} rows are cut at {workload.max_length:,} tokens."
    return concern("length", message, count > 0.01 * info.rows, "Raise max_length to keep more.")


def left_out_finding(check: str, problem: str, workload: Workload, info: DatasetInfo) -> Finding:
    share = _share(sum(workload.left_out.values()), info.rows)
    splits = ", ".join(f"{rows:,} of {split}" for split, rows in workload.left_out.items())
    return concern(check, f"{share} {problem} within {workload.max_length:,} tokens, and are left out ({splits}).")
