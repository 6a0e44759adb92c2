"""The targets that are saved on the server. Importing this registers every target's block with Prefect."""

from prefect.client.schemas.objects import BlockDocument

from prefect_finetune.blocks.documents import blocks_in, documents_of
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.spec.parameters import Compute
from prefect_finetune.targets import BLOCKS, block_of
from prefect_finetune.targets.base import LOCAL, Target
from prefect_finetune.targets.cheapest import CHEAPEST, Cheapest

BACKENDS = {backend: block_of(backend) for backend in BLOCKS}


def target_documents() -> list[BlockDocument]:
    return documents_of(BACKENDS.values())


def targets_in(documents: list[BlockDocument]) -> list[Target]:
    return [target for block in BACKENDS.values() for target in blocks_in(documents, block)]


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
    return matches[0]
