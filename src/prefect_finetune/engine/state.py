"""Everything that training changes, and its form as a checkpoint: safetensors and JSON, so no pickle."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from pydantic import BaseModel
from safetensors.torch import load_file, load_model, save_file, save_model

from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import EpochRecord, StepRecord


class Position(BaseModel):
    steps: list[StepRecord] = []
    epochs: list[EpochRecord] = []
    seconds: float = 0.0
    scaler: dict[str, Any] | None = None
    """fp16's loss scale."""


class TrainingState:
    def __init__(self, accelerator: Accelerator, network: Any, recipe: Recipe) -> None:
        self.accelerator = accelerator
        self.network = network.to(accelerator.device)
        self.position = Position()
        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        groups = [
            {"params": [p for p in self.parameters.values() if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in self.parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, lr=recipe.lr, fused=True)
        # Neither a loader nor a scheduler is prepared: accelerate would repeat rows and step once per rank.
        self.wrapped, self.optimizer = accelerator.prepare(network, self._adamw)

    @property
    def done(self) -> int:
        return len(self.position.steps)

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_model(self.network, str(folder / "model.safetensors"))
        moments = {
            f"{name}:{part}": value
            for name, parameter in self.parameters.items()
            for part, value in self._adamw.state.get(parameter, {}).items()
        }
        save_file(moments, folder / "optimizer.safetensors")
        scaler = self.accelerator.scaler
        self.position.scaler = scaler.state_dict() if scaler else None
        (folder / "position.json").write_text(self.position.model_dump_json())

    def read(self, folder: Path) -> None:
        load_model(self.network, folder / "model.safetensors")
        for key, value in load_file(folder / "optimizer.safetensors").items():
            name, _, part = key.rpartition(":")
            parameter = self.parameters[name]
            self._adamw.state[parameter][part] = value.to(parameter.device, copy=True)
        self.position = Position.model_validate_json((folder / "position.json").read_bytes())
        if self.accelerator.scaler and self.position.scaler:
            self.accelerator.scaler.load_state_dict(self.position.scaler)
