"""The deployments that prefect.yaml defines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from prefect.utilities.importtools import import_object

from prefect_finetune.coordinator.form_flow import FormFlow
from prefect_finetune.coordinator.presets import SUFFIXES, bundled_presets, read_preset
from prefect_finetune.errors import InputError

PREFECT_FILE = Path(__file__).with_name("prefect.yaml")


@dataclass(frozen=True)
class Deployment:
    name: str
    flow: FormFlow
    parameters: dict[str, Any]

    @property
    def full_name(self) -> str:
        return f"{self.flow.name}/{self.name}"


def deployments() -> list[Deployment]:
    return [
        Deployment(entry["name"], import_object(entry["entrypoint"]), entry.get("parameters") or {})
        for entry in yaml.safe_load(PREFECT_FILE.read_text())["deployments"]
    ]


def find_deployment(name: str) -> Deployment:
    """Find a deployment by `flow/name`, or by either half if that is unambiguous."""
    known = deployments()
    matches = [entry for entry in known if name in (entry.full_name, entry.name, entry.flow.name)]
    if len(matches) == 1:
        return matches[0]
    names = [entry.full_name for entry in matches or known]
    raise InputError(f'"{name}" does not name one deployment. Choose from: {", ".join(names)}.')


def with_parameters(name: str, values: dict[str, Any]) -> tuple[FormFlow, dict[str, Any]]:
    """Return the flow of a deployment or of a parameter file, and all its parameters, checked."""
    if name in bundled_presets() or name.endswith(SUFFIXES):
        values = values | {"preset": name}
        name = read_preset(name).deployment
    deployment = find_deployment(name)
    return deployment.flow, deployment.flow.validate_parameters(deployment.parameters | values)
