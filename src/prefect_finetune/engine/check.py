"""The check job: what would fail on a GPU machine fails here first, on a CPU and without weights.

Its training step is on fake tensors, which have shapes and no values. That shows the step's memory, and uses none.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fetching import fetch_models
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.inputs import open_for, with_rows
from prefect_finetune.engine.lifetimes import Lifetimes
from prefect_finetune.engine.networks import Loading, layers_of
from prefect_finetune.engine.objective import Objective
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy.replicated import DTYPES, Strategy
from prefect_finetune.engine.tokens import Tokens
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import CheckJob, TrainJob
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Layout
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.spec.results import Checked, ModelSize
from prefect_finetune.spec.workload import Trace
from prefect_finetune.store import open_store

_TOKENS = Compute.model_fields["micro_batch_tokens"].default


class _AsOnGpu(TorchFunctionMode):
    """Where a CPU would keep other tensors for the way back than a GPU does."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is functional.dropout and options["training"] and options["p"]:
            return torch.native_dropout(arguments[0], options["p"], True)[0]  # a mask of single bytes
        if function is functional.scaled_dot_product_attention and "dropout_p" in options:
            options |= {"dropout_p": 0}  # it stays fused
        return function(*arguments, **options)


class _Alone(Strategy):
    """One process that joins nobody."""

    def __init__(self, precision: str) -> None:
        self.layout = Layout(strategy="single", precision=precision, micro_batch_tokens=_TOKENS)
        self.device = torch.device("cpu")
        self.dtype = DTYPES[precision]


def build_fake(
    files: ModelFiles[Any], info: DatasetInfo, recipe: Recipe, rows: Tokens, session: Session
) -> Objective[Any]:
    """The model as training builds it, adapter included. `recipe` must name its precision."""
    loading = Loading(dtype=DTYPES[recipe.precision] if recipe.lora_rank else torch.float32, empty=True)
    with torch.device("meta"):
        model = files.for_training(info, recipe, rows, loading, session)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fakes = dict[int, Any]()
    for module in model.network.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and id(tensor) not in fakes:
                    with mode:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
                        fake.grad = torch.empty_like(fake) if tensor.requires_grad else None
                    fakes[id(tensor)] = tensor, fake  # the original is kept, so that its id is not given out again
                tensors[name] = tensor if tensor is None else fakes[id(tensor)][1]
    return model


def _micro_batches(model: Objective[Any], rows: Tokens) -> tuple[Indices, Indices]:
    """The row that needs most memory, and that row with as many others as a full micro-batch holds."""
    longest = np.flatnonzero(rows.lengths == rows.lengths.max())[:100]
    first = max(longest, key=lambda row: model.targets(rows, row[None]))
    budget = max(_TOKENS, 2 * rows.lengths[first])
    batch = np.append(first, np.random.RandomState(0).randint(len(rows.lengths), size=budget))
    sizes = np.full(len(batch), rows.lengths[first]) if model.padded else rows.lengths[batch]
    return batch[:1], batch[sizes.cumsum() <= budget]


def trace(model: Objective[Any], rows: Tokens, precision: str, session: Session) -> Trace:
    """Trace a step of a model from `build_fake`. Inputs stay real, since networks branch on their values."""
    network = model.network
    strategy = _Alone(precision)
    model.enable_packing(strategy, [rows], session)
    batches = _micro_batches(model, rows)

    def step(batch: Indices) -> Lifetimes:
        lives = Lifetimes(network.parameters())
        with lives, _AsOnGpu(), ExitStack() as hooks:
            for layer in layers_of(network):
                hooks.enter_context(layer.register_forward_pre_hook(lives.enter_layer))
                hooks.enter_context(layer.register_forward_hook(lives.leave_layer))
            with strategy.autocast():
                loss = model.loss(network, rows, batch, strategy.device)
            loss.backward()
        return lives

    network.train()
    steps = list(map(step, batches))
    tokens = [len(each) * rows.lengths[each[0]] if model.padded else rows.lengths[each].sum() for each in batches]
    return Trace(
        width=strategy.dtype.itemsize,
        padded=model.padded,
        tokens=tokens,
        peaks=[each.peak for each in steps],
        checkpointed_peaks=[each.checkpointed_peak for each in steps],
    )


def run(check: CheckJob, session: Session) -> Checked | ModelSize:
    job = check.job
    store = open_store(check.store)
    recipe = job.recipe if isinstance(job, TrainJob) else None
    fetch_models(job, store, session, weights=False)
    if check.size_only:
        files, max_length = open_for(job, session)
        active = files.skeleton.num_parameters(exclude_embeddings=True)
        return ModelSize(parameters=files.skeleton.num_parameters(), active=active, longest=max_length)
    inputs = with_rows(job, store, session)
    files = inputs.files
    if recipe and job.model.adapter:
        files.treat_as_merged()
    files.require_fit(job)
    files.try_extras(inputs)
    checked = Checked(**dict(inputs.workload(recipe)))
    if not recipe:
        return checked

    rows = inputs.rows("train")
    recipe = recipe.as_traced()
    quiet = Session(session.folder, lambda _: None)  # training says these things itself
    model = build_fake(files, check.job.dataset.info, recipe, rows, quiet)
    try:
        return checked.model_copy(update={"trace": trace(model, rows, recipe.precision, quiet)})
    except Exception as error:  # no reason to refuse: a sound network may need values, as some mixtures do
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        return checked.model_copy(update={"untraced_because": cause})
