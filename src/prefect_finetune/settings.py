"""Settings, read as Prefect reads its own: from the environment, `.env` or `prefect.toml`."""

import os
from pathlib import Path
from typing import ClassVar

from prefect.settings import get_current_settings
from prefect.settings.base import PrefectBaseSettings, build_settings_config
from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import SettingsConfigDict

from prefect_finetune.errors import InputError

PREFIX = "PREFECT_INTEGRATIONS_FINETUNE_"


class FinetuneSettings(PrefectBaseSettings):
    model_config: ClassVar[SettingsConfigDict] = build_settings_config(("integrations", "finetune"))

    store: str | None = Field(default=None, description="A folder, or s3://bucket/prefix.")
    emulate_gpus: bool = Field(default=False, description="Rehearse: run one CPU process for each requested GPU.")
    llama_cpp: Path | None = Field(default=None, description="A checkout of llama.cpp, whose converter exports use.")
    serve_token: SecretStr | None = Field(default=None, description="`serve` asks every client for this bearer token.")
    base_folder: Path = Field(default=Path(), description="Where relative paths start. `up` sets it for its workers.")

    def path(self, name: str) -> Path:
        return (self.base_folder / Path(name).expanduser()).resolve()


def current_settings() -> FinetuneSettings:
    try:
        return FinetuneSettings()
    except ValidationError as error:
        problem = error.errors()[0]
        name = PREFIX + str(problem["loc"][0]).upper()
        raise InputError(f"{name}: {problem['msg']}. Correct or unset it.") from error


def prefect_environment() -> dict[str, str]:
    """Return the variables that give a Prefect command the API and the settings of this process."""
    return {**os.environ, **get_current_settings().to_environment_variables(exclude_unset=True)}
