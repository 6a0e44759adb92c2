"""`target=cheapest`: all the saved targets as one."""

from abc import ABC

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.errors import InputError, TargetError
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Finding, Offer
from prefect_finetune.targets.base import Target

CHEAPEST = "cheapest"


class Cheapest(Target, ABC):  # Prefect registers no block type for a class that names ABC
    backend = CHEAPEST
    is_remote = True

    members: dict[str, Target]

    @property
    def name(self) -> str:
        return CHEAPEST

    @property
    def rents_machines(self) -> bool:
        return any(member.rents_machines for member in self.members.values())

    def owner(self, offer: Offer) -> Target:
        return self.members[str(offer.target)]

    def offers(self, compute: Compute, store: FinetuneStore) -> list[Offer]:
        return self.survey(Execution(compute=compute), store)[0]

    def check(self, store: FinetuneStore, thorough: bool) -> list[Finding]:
        return [_about(name, found) for name, each in self.members.items() for found in each.check(store, thorough)]

    def survey(self, execution: Execution, store: FinetuneStore) -> tuple[list[Offer], list[Finding]]:
        """A member that cannot take the job stays in the plan, as a rejected offer with the reason."""
        offers: list[Offer] = []
        findings: list[Finding] = []
        for name, member in self.members.items():
            try:
                own, found = member.survey(execution, store)
                if failed := [each.message for each in found if each.status == "failed"]:
                    raise TargetError(" ".join(failed))
            except (InputError, TargetError) as error:
                offers.append(Offer(instance=name, obstacle=str(error)))
                if isinstance(error, TargetError):
                    findings.append(Finding(check=name, status="warning", message=f"{name} is passed over. {error}"))
                continue
            offers += (_of(name, offer) for offer in own)
            findings += (_about(name, each) for each in found)
        return offers, findings

    def share(self, execution: Execution, runs: int) -> list[dict[str, str]]:
        """Any of the runs may come to this machine, if it fits them."""
        here = next(member for member in self.members.values() if not member.is_remote)
        try:
            here.require_fit(execution)
        except InputError:
            return super().share(execution, runs)
        return here.share(execution, runs)


def _of(name: str, offer: Offer) -> Offer:
    return offer.model_copy(update={"target": name, "qualifier": f"{name}: {offer.qualifier}".strip()})


def _about(name: str, found: Finding) -> Finding:
    return found.model_copy(update={"check": f"{name}: {found.check}"})
