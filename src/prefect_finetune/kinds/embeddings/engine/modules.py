"""The files in which sentence-transformers keeps a model's pooling and prompts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

FILES = ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_POOLING = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
"""With each one's name before version 6."""
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else {}


@dataclass(frozen=True)
class Modules:
    pooling: str
    prompts: dict[str, str]
    """It always has `query` and `document`."""
    default_prompt: str | None
    lower_case: bool
    max_length: int | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A model without these files gets mean pooling, as in sentence-transformers."""
        paths = {each["type"].rpartition(".")[2]: each["path"] for each in _read(folder / FILES[0])}
        if unknown := paths.keys() - _MODULES.keys():
            raise ValueError(f"it has a {min(unknown)} module, and only pooling can follow the network here")
        pooling = _read(folder / Path(paths.get("Pooling", "1_Pooling")).name / "config.json")
        if "Pooling" in paths and not pooling:
            raise ValueError(f"{paths['Pooling']}/config.json, which says how it pools, is missing")
        modes = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if "mode_" in name and on]
        asked = pooling.get("pooling_mode") or modes or "mean"
        mode = next((new for new, old in _POOLING.items() if asked in (new, [new], [old])), None)
        if not mode:
            raise ValueError(f"its pooling is {asked}, and not one of {', '.join(_POOLING)}")
        if pooling.get("include_prompt") is False:
            raise ValueError("its pooling leaves the prompt out, which is not done here")
        network, whole = (_read(folder / name) for name in FILES[2:])
        prompts = whole.get("prompts") or {}
        default = whole.get("default_prompt_name")
        document = next((prompts[name] for name in ("document", "passage", "corpus", default) if prompts.get(name)), "")
        prompts = prompts | {"query": prompts.get("query") or prompts.get(default) or "", "document": document}
        return cls(mode, prompts, default, bool(network.get("do_lower_case")), network.get("max_seq_length"))

    def write(self, folder: Path, width: int, max_length: int) -> None:
        """In the form that every version reads. Vectors have length 1, since they were trained for their cosine."""
        contents = [
            [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
                for index, (name, path) in enumerate(_MODULES.items())
            ],
            {"word_embedding_dimension": width}
            | {f"pooling_mode_{old}": new == self.pooling for new, old in _POOLING.items()},
            {"max_seq_length": max_length, "do_lower_case": self.lower_case},
            {"prompts": self.prompts, "default_prompt_name": self.default_prompt, "similarity_fn_name": "cosine"},
        ]
        (folder / _MODULES["Pooling"]).mkdir()
        for name, content in zip(FILES, contents, strict=True):
            (folder / name).write_text(json.dumps(content, indent=2))
