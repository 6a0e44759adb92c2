"""A run's own metrics. They are loaded and tried on the coordinator, before any machine starts."""

from prefect_finetune.blocks.endpoint import endpoint_at
from prefect_finetune.errors import InputError
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.gate import choose_metric
from prefect_finetune.scores.judge import Judge
from prefect_finetune.scores.own import Metric, load_metric
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.parameters import OwnMetrics, Scoring
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.store import Store

_TRIAL_ROWS = 32
_FIGURES = ("rows", "loss", "tokens", "answered_rows", "answer_tokens")


def own_metrics(parameters: Group, store: Store) -> dict[str, Metric]:
    options = parameters.part(OwnMetrics)
    found: dict[str, Metric] = {}
    endpoint = endpoint_at(options.judge_url, options.judge_model) if options.judge_url else None
    judge = Judge(endpoint, options.judge_question, store) if endpoint else None
    for spec in dict.fromkeys(options.metrics or ()):
        metric = load_metric(spec, current_settings().base_folder, judge)
        if metric.name in found:
            raise InputError(f'metrics: two of them are called "{metric.name}". Rename one.')
        found[metric.name] = metric
    return found


def try_metrics(metrics: dict[str, Metric], dataset: DatasetRef, scoring: Scoring, store: Store) -> None:
    """Call each with the references as its outputs, so that a mistake in it costs no training."""
    info = dataset.info
    kind = kind_of(info.task)
    for name, metric in metrics.items():
        if name in (choose_metric("metrics", None, info), *info.metrics, *_FIGURES):
            raise InputError(f'metrics: "{name}" is reported already. Rename yours, or leave it out.')
        kind.require_metric(name, scoring, info)
        rows = 1 if isinstance(metric.function, Judge) else _TRIAL_ROWS  # a judge is paid for each
        metric.outcomes(kind.example_outputs(store, dataset, rows))
