"""`parameters`: a deployment's form, in the terminal."""

from typing import Any

from prefect_finetune.cli.output import Output
from prefect_finetune.deployments.catalog import Deployment, find_deployment
from prefect_finetune.formatting import show_value


def described(deployment: Deployment) -> dict[str, dict[str, Any]]:
    """Return the deployment's parameters in the order of the UI's form."""
    schema = deployment.flow.parameters
    return {
        name: {
            "required": name in schema.required,
            "default": field.get("default"),
            "choices": field.get("items", field).get("enum"),
            "description": field["description"],
        }
        for name, field in schema.properties.items()
    }


def parameter_row(name: str, field: dict[str, Any]) -> dict[str, str]:
    default = "" if field["default"] is None else show_value(field["default"])
    if field["required"]:
        default = "required"
    choices = f" Choices: {', '.join(field['choices'])}." if field["choices"] else ""
    return {"parameter": name, "default": default, "meaning": field["description"] + choices}


def list_parameters(name: str, output: Output) -> None:
    deployment = find_deployment(name)
    fields = described(deployment)
    output.table([parameter_row(*each) for each in fields.items()])
    output.result({"deployment": deployment.full_name, "parameters": fields})
