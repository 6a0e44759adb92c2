"""The self-test's job: real training jobs on made-up models and rows, held against stock transformers."""

import gc

import torch
from accelerate.utils import gather_object

from prefect_finetune.engine.selftest.checks import checks_for
from prefect_finetune.engine.selftest.harness import Failed, Harness, Skipped
from prefect_finetune.engine.session import Session
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.spec.jobs import CheckResult, CheckStarted, SelfTestJob, TrainJob
from prefect_finetune.spec.results import JobsLeft


def run(job: SelfTestJob, session: Session) -> JobsLeft:
    """Any other error than `Failed` ends the job, since ranks may then be out of step. Its launcher goes on."""
    checks = checks_for(job.quick and not job.only)
    if name := min(set(job.only) - set(checks), default=None):
        raise InputError(f'There is no check named "{name}". {suggest(name, checks)}')
    harness = Harness(job, session)
    names = [name for name in checks if name in (job.only or checks)]
    jobs = {}
    for name in (name for name in names if name not in job.done):
        session.report(CheckStarted(name=name, fraction_done=names.index(name) / len(names)))
        try:
            found = checks[name](harness)
            if isinstance(found, TrainJob):
                jobs[name] = found
                continue
            own = CheckResult(name=name, status="passed", detail=found)
        except Skipped as reason:
            own = CheckResult(name=name, status="skipped", detail=str(reason))
        except Failed as reason:
            own = CheckResult(name=name, status="failed", detail=str(reason))
        results = gather_object([own])
        session.report(next((each for each in results if each.status == "failed"), results[0]))
        gc.collect()
        torch.cuda.empty_cache()
    return JobsLeft(jobs=jobs)
