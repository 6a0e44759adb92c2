"""What an export run returns, and how an export is shown beside its model."""

from typing import Any, Self

from prefect_finetune.formatting import describe_bytes, describe_figure, describe_interval, filled
from prefect_finetune.report.result import Result
from prefect_finetune.spec.exports import RUNTIMES, ExportRef, ExportScores
from prefect_finetune.spec.references import Scores


def export_table(scores: ExportScores, format: str) -> list[dict[str, str]]:
    old, new = scores.original, scores.export
    unit = "tokens" if format == "gguf" else "rows"
    rows = [
        [
            name,
            *(describe_figure(each.scores[name]) for each in (old, new)),
            "" if paired["difference"] is None else f"{paired['difference']:+.3f}",
            describe_interval(paired["interval"], signed=True),
        ]
        for name, paired in scores.differences.items()
    ]
    if scores.coverage:
        before = scores.coverage["original"]
        after = scores.coverage["export"]
        rows.append(["coverage", f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}", ""])
    rows += [
        ["size", describe_bytes(old.bytes), describe_bytes(new.bytes), f"{new.bytes / old.bytes:.2f}x", ""],
        [f"{unit} a second", f"{old.speed:,.1f}", f"{new.speed:,.1f}", f"{new.speed / old.speed:.2f}x", ""],
    ]
    titles = [f"on {scores.rows:,} {scores.split} rows", "model", "export", "difference", "95% interval"]
    return [dict(zip(titles, row, strict=True)) for row in rows]


class ExportResult(Result):
    model: dict[str, Any]
    export: ExportRef
    metrics: Scores
    """The export's, in its own runtime."""
    output: str | None = None

    @classmethod
    def of(cls, run: str, model_id: str, export: ExportRef) -> Self:
        metrics = {export.scores.split: export.scores.export.scores}
        return cls(run=run, model={"id": model_id}, export=export, metrics=metrics)

    def table(self) -> list[dict[str, str]]:
        return export_table(self.export.scores, self.export.format)

    def summary(self) -> str:
        name, before, after, *_ = self.table()[0].values()
        return f"{self.export.format}: {name} {after}, and the model has {before}"

    def facts(self) -> dict[str, str]:
        export = self.export
        scores = export.scores
        form = export.format if export.quantize == "none" else f"{export.format} in {export.quantize}"
        alike = (
            "get the same prompt tokens as in training" if export.format == "gguf" else "are decided as by the model"
        )
        same = f"{scores.rows - scores.rows_changed:,} of {scores.rows:,} rows"
        lines = {
            "Run": self.run,
            "Export": f"{export.id}{' (cached)' if export.cached else ''}: model {self.model['id']} as {form}",
            "Checked": f"In {RUNTIMES[export.format]}, {same} {alike}.",
            "Tag": self.tag,
            "Files": self.output or export.uri,
            "Report": self.report,
        }
        return filled(lines)
