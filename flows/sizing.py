"""What a recipe's rules need to know: the rows, the model's size and the GPU."""

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.data.profile import Profile, profile
from prefect_finetune.formatting import show_values
from prefect_finetune.kinds import kind_of
from prefect_finetune.kinds.sizing import Card
from prefect_finetune.planning.estimates import assumed_speed
from prefect_finetune.planning.offers import rejection_reason
from prefect_finetune.report.progress import log
from prefect_finetune.spec.forms import SizedParameters
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.parameters import Budget, Prompting
from prefect_finetune.spec.references import DatasetRef
from prefect_finetune.targets.base import Target
from prefect_finetune.tasks.check import size_of
from prefect_finetune.work import Train


def profile_of(dataset: DatasetRef, store: FinetuneStore) -> Profile:
    artifact = store.opened.load(f"datasets/{dataset.id}")
    return profile(store.opened, artifact, kind_of(dataset.info.task).read_by_a_model)


def card_of(target: Target, execution: Execution, budget: Budget, store: FinetuneStore) -> Card | None:
    """Return the GPU of the cheapest machine that the run may have."""
    if not execution.compute.gpus:
        return None
    offers, _ = target.survey(execution, store)
    allowed = [offer for offer in offers if not rejection_reason(offer, execution.compute, budget)]
    if not (cheapest := min(allowed, key=lambda offer: offer.price or 0, default=None)):
        return Card()
    known = {"name": cheapest.gpu, "memory_mib": cheapest.gpu_memory_mib, "flops": assumed_speed(cheapest, 1)}
    return Card()._replace(**{name: value for name, value in known.items() if value})  # type: ignore[arg-type]


def with_usual_values(work: Train, p: SizedParameters, store: FinetuneStore) -> Train:
    """Fill in what is unset. No machine and no budget has a say, so the recipe is the same wherever it runs."""
    if not p.unset:
        return work
    size = size_of(work.model, work.dataset, p.part(Prompting), store)
    kind = kind_of(work.dataset.info.task)
    usual = kind.usual_values(profile_of(work.dataset, store), size, p.batch_size, bool(p.lora_rank))
    chosen = {name: usual[name] for name in p.unset}
    log(f"Chosen from the data and the model: {show_values(chosen)}.")
    return work.model_copy(update={"recipe": work.recipe.model_copy(update=chosen)})
