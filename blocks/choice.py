"""Finding the target that a run means."""

from prefect.client.schemas.objects import BlockDocument

from prefect_finetune.blocks.docker import DockerTarget
from prefect_finetune.blocks.documents import blocks_in, documents_of
from prefect_finetune.blocks.ecs import EcsTarget
from prefect_finetune.blocks.slurm import SlurmTarget
from prefect_finetune.blocks.ssh import SshTarget
from prefect_finetune.blocks.targets import LOCAL, LocalTarget, RemoteTarget, Target
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.spec.parameters import Compute

KINDS: dict[str, type[Target]] = {
    kind.kind: kind for kind in (LocalTarget, DockerTarget, EcsTarget, SlurmTarget, SshTarget)
}


def target_documents() -> list[BlockDocument]:
    return documents_of(KINDS.values())


def targets_in(documents: list[BlockDocument]) -> list[Target]:
    return [target for kind in KINDS.values() for target in blocks_in(documents, kind)]


def saved_targets(with_local: bool = False) -> list[Target]:
    """`with_local` adds the target `local`, which exists whether or not it is saved."""
    targets = targets_in(target_documents())
    if with_local and not any(target.name == LOCAL for target in targets):
        targets.insert(0, LocalTarget())
    return targets


def choose_target(compute: Compute) -> Target:
    targets = saved_targets(with_local=True)
    defaults = [t for t in targets if isinstance(t, RemoteTarget) and t.default_for_gpus]
    if compute.target is None and (compute.gpus or compute.gpu_type or compute.nodes > 1) and defaults:
        matches: list[Target] = [*defaults]
    else:
        matches = [target for target in targets if target.name == (compute.target or LOCAL)]
    if not matches:
        names = [target.name for target in targets]
        raise InputError(f'target: there is none named "{compute.target}". {suggest(str(compute.target), names)}')
    if len(matches) > 1:
        names = [f"{target.name} ({target.kind})" for target in matches]
        raise InputError(f"target: {' and '.join(names)} both claim this run. Name one, or edit the other block.")
    return matches[0]
