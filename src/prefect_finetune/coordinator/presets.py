"""Parameter files: YAML or JSON that names a deployment and gives values for it."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.settings import current_settings
from prefect_finetune.spec.fields import Group, Spec

SUFFIXES = (".yaml", ".yml", ".json")
_BUNDLED = Path(__file__).parent.with_name("deployments") / "presets"


class PresetFile(Spec):
    deployment: str
    parameters: dict[str, Any]


def bundled_presets() -> dict[str, Path]:
    return {file.stem: file for file in sorted(_BUNDLED.glob("*.yaml"))}


def read_preset(name: str) -> PresetFile:
    bundled = bundled_presets()
    if name not in bundled and not name.endswith(SUFFIXES):
        raise InputError(f'preset: "{name}" is neither a bundled one nor a YAML or JSON file. {suggest(name, bundled)}')
    file = bundled.get(name) or current_settings().path(name)
    try:
        return PresetFile.model_validate(yaml.safe_load(file.read_bytes()))
    except OSError as error:
        raise InputError(f"preset: cannot read {file} ({error.strerror}). Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"preset: {file} is not valid YAML or JSON: {error}") from None
    except ValidationError:
        raise InputError(f"preset: {file} should hold `deployment` and `parameters`, and nothing else.") from None


def with_preset(deployment: str, form: type[Group], values: dict[str, Any]) -> dict[str, Any]:
    """The values of a run that may name a preset. Its own come first, then the preset's."""
    name = values.get("preset")
    if not name:
        return values
    preset = read_preset(str(name))
    if preset.deployment not in (deployment, deployment.partition("/")[2]):
        raise InputError(f'preset: "{name}" is for {preset.deployment}, not {deployment}. Run that deployment.')
    defaults = {key: field.default for key, field in form.model_fields.items()}
    # The UI's form and a call in Python send every default too, and those are not choices.
    if all(key in values for key, field in form.model_fields.items() if not field.is_required() and field.default):
        values = {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}
    return preset.parameters | values | {"preset": None}
