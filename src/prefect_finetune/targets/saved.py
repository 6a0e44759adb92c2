"""The targets that are saved on the server. Importing this registers every target's block with Prefect."""

from abc import ABC

from prefect.client.schemas.objects import BlockDocument

from prefect_finetune.blocks.documents import block_in, documents_of
from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets import BLOCKS, block_of
from prefect_finetune.targets.base import LOCAL, Target
from prefect_finetune.targets.cheapest import CHEAPEST, Cheapest

BACKENDS = {backend: block_of(backend) for backend in BLOCKS}


class InvalidTarget(Target, ABC):  # Prefect registers no block type for a class that names ABC
    """A saved block with a wrong field. It fails its own runs, and no others."""

    backend = "invalid"
    is_remote = True

    document: BlockDocument
    problem: str

    @property
    def name(self) -> str:
        return str(self.document.name)

    @property
    def is_default(self) -> bool:
        return self.document.data.get("default_for_gpus") is True

    def require_fit(self, execution: Execution) -> None:
        raise InputError(self.problem)

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        return []

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        return []


def target_documents() -> list[BlockDocument]:
    return documents_of(BACKENDS.values())


def _target_in(document: BlockDocument, block: type[Target]) -> Target:
    try:
        return block_in(document, block)
    except InputError as error:
        return InvalidTarget(document=document, problem=str(error))


def targets_in(documents: list[BlockDocument]) -> list[Target]:
    return [
        _target_in(document, block)
        for block in BACKENDS.values()
        for document in documents
        if document.block_type and document.block_type.slug == block.get_block_type_slug()
    ]


def saved_targets(with_local: bool = False) -> list[Target]:
    """`with_local` adds the target `local`, which exists whether or not it is saved."""
    targets = targets_in(target_documents())
    if with_local and not any(target.name == LOCAL for target in targets):
        targets.insert(0, BACKENDS[LOCAL]())
    return targets


def choose_target(compute: Compute) -> Target:
    targets = saved_targets(with_local=True)
    defaults = [target for target in targets if target.is_default]
    if compute.target is None and (compute.gpus or compute.gpu_type or compute.nodes > 1) and defaults:
        matches = defaults
    else:
        matches = [target for target in targets if target.name == (compute.target or LOCAL)]
    if not matches and compute.target == CHEAPEST:
        return Cheapest(members={target.name: target for target in targets})
    if not matches:
        names = [*(target.name for target in targets), CHEAPEST]
        raise InputError(f'target: there is none named "{compute.target}". {suggest(str(compute.target), names)}')
    if len(matches) > 1:
        names = [f"{target.name} ({target.backend})" for target in matches]
        raise InputError(f"target: {' and '.join(names)} both claim this run. Name one, or edit the other block.")
    if isinstance(matches[0], InvalidTarget):
        raise InputError(matches[0].problem)
    return matches[0]
