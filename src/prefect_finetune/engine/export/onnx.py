"""An encoder as ONNX, through transformers' exporter, and scored by its kind's own evaluation."""

import inspect
import time
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import onnx_ir
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from onnxruntime.quantization import quantize_dynamic
from transformers.exporters.configs import OnnxConfig
from transformers.exporters.exporter_onnx import OnnxExporter
from transformers.modeling_outputs import SequenceClassifierOutput

from prefect_finetune.engine.evaluate import evaluate
from prefect_finetune.engine.fetching import fetch_model
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.inputs import local_inputs, open_for, open_model
from prefect_finetune.engine.merge import write_merged
from prefect_finetune.engine.networks import Loading
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.errors import ExportRefused, InputError, is_out_of_memory
from prefect_finetune.formatting import counted
from prefect_finetune.keys import evaluate_key
from prefect_finetune.spec.exports import ONNX_FILE, Exported, Measured
from prefect_finetune.spec.jobs import EvaluateJob, ExportJob
from prefect_finetune.spec.references import TRAINING_FILE, ModelSource
from prefect_finetune.store import open_store

_LARGEST_FILE = 2**31 - 2**26
"""Protobuf ends at 2 GiB, so larger weights go into a second file."""
_REMEDY = "Serve what `prefect-finetune pull --merge` writes instead."
_EXAMPLES = ["a b c d e f g", "a", "a b"]
"""Their number and their length differ, and neither is 1, or the trace would fix them."""


@runtime_checkable
class _HasOwnOutputs(Protocol):
    def graph_outputs(self, outputs: Any, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return a graph's outputs by name, from its network's. The first is the one that an objective reads."""


class OnnxNetwork(torch.nn.Module):
    """What an objective needs of a network, from onnxruntime."""

    def __init__(self, file: Path, config: Any) -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.config = config
        self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def forward(self, **inputs: Any) -> Any:
        inputs.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
        given = {each.name: inputs[each.name].numpy() for each in self._session.get_inputs()}
        try:
            outputs = self._session.run(None, given)
        except (Fail, InvalidArgument, RuntimeException) as error:
            rows, tokens = inputs["input_ids"].shape
            raise ExportRefused(
                f"In onnxruntime, this {self.config.model_type} model fails on {counted(rows, 'row')} of "
                f"{counted(tokens, 'token')} ({str(error).strip()}). {_REMEDY}"
            ) from error
        return SequenceClassifierOutput(logits=torch.from_numpy(outputs[0]))


def _replace_outputs(network: Any, files: _HasOwnOutputs) -> None:
    """The exporter names a graph's outputs by what `forward` returns, so a hook would come too late."""
    forward = network.forward

    @wraps(forward)
    def with_own_outputs(**inputs: Any) -> dict[str, torch.Tensor]:
        return files.graph_outputs(forward(**inputs), inputs["attention_mask"])

    network.forward = with_own_outputs


def _graph(network: Any, tokenizer: Any) -> Any:
    example = tokenizer(_EXAMPLES, padding=True, return_tensors="pt")
    inputs = {name: each for name, each in example.items() if name in inspect.signature(network.forward).parameters}
    if hasattr(network.config, "use_cache"):
        network.config.use_cache = False
    try:
        graph = OnnxExporter().export(network, inputs, config=OnnxConfig(dynamic=True)).program
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"format: transformers' ONNX exporter cannot convert this {network.config.model_type} model "
            f"({str(error).strip().splitlines()[0]}). {_REMEDY}"
        ) from error
    return ClearMetadataAndDocStringPass()(graph).model  # each node would name this machine's source files


def _merged(job: ExportJob, files: ModelFiles[Any], session: Session) -> Any:
    if job.model.adapter:
        folder = session.folder / "merged"
        write_merged(files, folder, torch.float32)
        files.save_beside_weights(folder)
        files = open_model(_as_whole(job.model, folder), job.dataset.info.task, session)
    network, _ = files.stored_network(Loading())
    return network.eval()


def _as_whole(model: ModelSource, folder: Path) -> ModelSource:
    return model.model_copy(update={"folder": str(folder), "adapter": False, "quantize": "none"})


def convert(job: ExportJob, session: Session, folder: Path) -> None:
    files, max_length = open_for(job, session)
    network = _merged(job, files, session)
    file = folder / ONNX_FILE
    quantized = job.exporting.quantize != "none"
    large = 4 * network.num_parameters() > _LARGEST_FILE
    plain = folder.parent / ONNX_FILE if quantized else file
    if isinstance(files, _HasOwnOutputs):
        _replace_outputs(network, files)
    graph = _graph(network, files.tokenizer)
    if quantized:  # the quantiser infers the shapes again, and refuses others
        inner = {value for node in graph.graph for value in node.outputs} - set(graph.graph.outputs)
        for value in (*inner, *graph.graph.initializers.values()):
            value.shape = None
    onnx_ir.save(graph, plain, external_data=f"{ONNX_FILE}.data" if large else None)
    if quantized:
        # Seven bits, since processors without VNNI overflow on eight, and the score must hold on those too.
        quantize_dynamic(plain, file, per_channel=True, reduce_range=True, use_external_data_format=large)
    network.config.save_pretrained(folder)
    if files.tokenizer.is_fast:  # so that tokenizer.json alone cuts and pads a batch
        files.tokenizer(_EXAMPLES, padding=True, truncation=True, max_length=max_length)
    files.save_beside_weights(folder)
    (folder / TRAINING_FILE).unlink(missing_ok=True)


def _score(job: ExportJob, model: ModelSource, session: Session, output: Path) -> Measured:
    key = evaluate_key(job.dataset.id, model, job.options)
    scoring = EvaluateJob(store=job.store, key=key, model=model, dataset=job.dataset, scoring=job.options)
    files, max_length = open_for(scoring, session)
    inputs = local_inputs(scoring, files, max_length, session)
    strategy = inputs.strategy(ranks.join(job.hardware), ranks.claim_machine(job.hardware))
    strategy.packs = False  # both forms get the same padded batches
    file = files.folder / ONNX_FILE
    if file.exists():
        network = OnnxNetwork(file, files.config)
        # A server gets single rows, which the trace has not seen and the scoring may not.
        network(**files.tokenizer(_EXAMPLES[:1], return_tensors="pt", return_attention_mask=True))
        files.loaded = network, None
    else:
        files.loaded = files.placed_network(strategy)
    seconds = []
    files.loaded[0].register_forward_pre_hook(lambda *_: seconds.append(-time.perf_counter()))
    files.loaded[0].register_forward_hook(lambda *_: seconds.append(time.perf_counter()))
    without_base = scoring.model_copy(update={"model": model.model_copy(update={"base": None})})
    details = evaluate(replace(inputs, job=without_base), strategy, output)
    assert details, "there is one rank"
    (scores,) = details.metrics.values()
    return Measured(scores=scores, speed=job.dataset.info.rows / sum(seconds))


def export(job: ExportJob, session: Session) -> Exported:
    fetch_model(job.model, open_store(job.store), session)
    folder = Path(job.folder, "files")
    folder.mkdir()
    session.note("Converting to ONNX.")
    convert(job, session, folder)
    session.note(f"Scoring {job.dataset.info.rows:,} rows with torch, and then with onnxruntime.")
    return Exported(
        original=_score(job, job.model, session, folder.with_name("original")),
        export=_score(job, _as_whole(job.model, folder), session, folder.with_name("export")),
    )
