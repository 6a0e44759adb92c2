"""The contract of every strategy, and its simplest form: each rank has the whole network (DDP)."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object
from torch.nn.parallel import DistributedDataParallel

from prefect_finetune.engine.batches import Indices, split_batch
from prefect_finetune.engine.networks import Loading, reads_padding, untie, weight_names
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy.ranks import send, sum_over_ranks
from prefect_finetune.errors import EngineCrash, InputError
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Layout

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WEIGHT = ""
"""The part of a parameter's state that is the parameter itself. The others have the optimizer's names."""
MOMENTS = ("exp_avg", "exp_avg_sq")
T = TypeVar("T")


class Shard(NamedTuple):
    """A run of values from one flattened tensor."""

    name: str
    part: str
    start: int
    values: torch.Tensor


def _move_gradient(parameter: Any, place: torch.Tensor) -> None:
    if parameter.grad is not None and parameter.grad.data_ptr() != place.data_ptr():
        parameter.grad = place.copy_(parameter.grad)


class Strategy:
    """Every rank must call each method but `fall_back`, in the same order."""

    sharded = False
    packs = True
    """Whether rows may be packed, where the network allows it."""

    network: Any
    module: Any
    """The network as training calls it."""
    parameters: dict[str, Any]
    """Those that are trained, under the names that they have in the plain network."""

    def __init__(self, accelerator: Accelerator, layout: Layout) -> None:
        self.accelerator = accelerator
        self.layout = layout
        self.fallbacks: list[Layout] = []
        """Leaner layouts, for when memory runs out."""
        # With its index, which accelerate leaves out in a lone process and then needs for 4-bit weights.
        on_gpu = accelerator.device.type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self.dtype = DTYPES[layout.precision]

    @property
    def replica(self) -> tuple[int, int]:
        """Among the ranks whose `shards` are the same: this one's place, and their number."""
        return (0, 1) if self.sharded else (self.accelerator.process_index, self.accelerator.num_processes)

    def loading(self, frozen: bool, quantized: bool) -> Loading:
        """Weights that are trained stay in fp32. In a sharded run the first rank reads them for the others."""
        return Loading(
            dtype=self.dtype if frozen else torch.float32,
            device=None if self.sharded else self.device,
            empty=self.sharded and not self.accelerator.is_main_process,
            quantized=quantized,
            frozen=frozen,
        )

    def place(self, network: Any) -> None:
        """Make a network ready to run."""
        self.network = self.module = network if getattr(network, "is_quantized", False) else network.to(self.device)

    def prepare(self, network: Any, recipe: Recipe) -> None:
        """Make a network ready to train."""
        self._recipe = recipe
        if self.layout.gradient_checkpointing:
            self._checkpoint_activations(network)
        self.place(network)
        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self._wrap()

    @staticmethod
    def _checkpoint_activations(network: Any) -> None:
        # transformers 5.17 has the second name only.
        enable = getattr(network, "activation_checkpointing_enable", None) or network.gradient_checkpointing_enable
        enable({"use_reentrant": False})

    def fall_back(self) -> bool:
        """Drop the step's gradients and take the next leaner layout, on this rank alone.

        It cannot where other ranks wait within an exchange of weights or gradients.
        """
        if self.sharded or not self.fallbacks:
            return False
        if isinstance(self.module, DistributedDataParallel):
            try:
                self.module._check_reducer_finalized()
            except RuntimeError:
                return False
            self.module.reducer._reset_state()
        self._optimizer.zero_grad()
        self.layout = self.fallbacks.pop(0)
        if self.layout.gradient_checkpointing:
            self._checkpoint_activations(self.network)
        return True

    def _wrap(self) -> None:
        for parameter in self.parameters.values():
            # A shard is a view of the flattened tensor. And on a CPU a weight is still mapped from its file,
            # which the first update would copy a small page at a time.
            if parameter.is_cpu or not parameter.is_contiguous():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        self._plain_optimizer = self._new_optimizer()
        # Nothing else is prepared: accelerate would turn all logits into fp32, repeat rows and step once per rank.
        self._optimizer = self.accelerator.prepare_optimizer(self._plain_optimizer, device_placement=False)
        if self.layout.strategy == "ddp":
            self._replicate()

    def _replicate(self) -> None:
        """Wrap the network in DDP, with the gradients in its buckets and nowhere else.

        DDP moves a gradient there only in a step's last micro-batch, so the earlier ones would keep a second copy.
        """
        for parameter in self.parameters.values():
            parameter.grad = torch.empty_like(parameter)  # DDP replaces it with its place in a bucket
        # Rows need not reach every weight, such as a mixture's experts. This also keeps the buckets where they are.
        self.module = DistributedDataParallel(
            self.network, broadcast_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        self.module._set_ddp_sink_clone(False)  # or it would copy the logits
        for parameter in self.parameters.values():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, place=parameter.grad))
            parameter.grad = None

    def _require_active(self, active: bool) -> None:
        if not active:
            raise EngineCrash(f"The job asks for {self.layout.strategy}, and that is not what was set up.")

    def _groups(self) -> list[dict[str, Any]]:
        def group(matrices: bool) -> dict[str, Any]:
            members = [p for p in self.parameters.values() if (len(getattr(p, "ds_shape", p.shape)) > 1) == matrices]
            return {"params": members, "weight_decay": self._recipe.weight_decay if matrices else 0}

        return [each for each in (group(True), group(False)) if each["params"]]

    def _new_optimizer(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self._groups(), lr=self._recipe.lr, fused=True)

    def _set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr

    def _align(self, network: Any) -> None:
        """Check that an empty network matches the first rank's, and give it that one's buffers."""
        (names,) = broadcast_object_list([weight_names(network)])
        untie(network, names)
        own = [(name, value.shape, value.dtype) for name, value in network.named_parameters()]
        if broadcast_object_list([own])[0] != own:
            raise InputError("strategy: this model's weights differ from what its config.json builds. Use ddp.")
        for buffer in network.buffers():
            self._share(buffer)

    def _share(self, tensor: torch.Tensor) -> None:
        """Move to the device, with the first rank's values."""
        tensor.data = tensor.data.to(self.device).contiguous()
        if self.accelerator.num_processes > 1:
            torch.distributed.broadcast(tensor.data, 0)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.dtype != torch.float32 else nullcontext()

    def share_of(
        self,
        rows: Indices,
        lengths: Indices,
        padded: bool,
        training: bool = False,
        budget: int | None = None,
        groups: Indices | None = None,
    ) -> list[tuple[Indices, bool]]:
        """This rank's micro-batches, and whether each counts.

        Where ranks exchange gradients or weights, they must make the same number of calls, so fillers are added.
        """
        budget = budget or self.layout.micro_batch_tokens
        ranks = self.accelerator.num_processes
        shares = split_batch(rows, lengths, ranks, budget, padded, groups, one_length=reads_padding(self.network))
        own = [(micro_batch, True) for micro_batch in shares[self.accelerator.process_index]]
        missing = max(map(len, shares)) - len(own) if training or self.layout.splits_weights else 0
        return own + [(rows[[lengths[rows].argmin()]], False) for _ in range(missing)]

    def map_rows(
        self,
        work: Callable[[Indices], Iterable[T]],
        rows: Indices,
        lengths: Indices,
        padded: bool,
        advance: Advance = uncounted,
    ) -> list[T]:
        """Share the rows out. `work` gives a value for each row of a micro-batch, and every rank gets them all."""
        own: list[tuple[int, T]] = []
        self.network.eval()
        for batch, counts in self.share_of(rows, lengths, padded):
            with torch.no_grad(), self.autocast():
                values = list(work(batch))
            if counts:
                own += zip(batch.tolist(), values, strict=True)
            advance(len(batch) * self.accelerator.num_processes)  # the other ranks keep about this pace
        found = dict(gather_object(own))
        return [found[row] for row in rows.tolist()]

    @torch.no_grad()
    def tabulate(
        self,
        work: Callable[[Indices], torch.Tensor],
        width: int,
        rows: Indices,
        lengths: Indices,
        padded: bool,
        advance: Advance,
    ) -> torch.Tensor:
        """The same for lines of numbers, which stay on the device until the end: [rows, width]. `rows` must ascend.

        Each row belongs to one rank, which fills in its line; the others leave zeros, and the tables are summed.
        """
        self.network.eval()
        table = torch.zeros(len(rows), width, device=self.device)
        for batch, counts in self.share_of(rows, lengths, padded):
            with self.autocast():
                lines = work(batch)
            if counts:
                table[send(rows.searchsorted(batch), self.device)] = lines
            advance(len(batch) * self.accelerator.num_processes)
        return sum_over_ranks(self.accelerator, table)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around one micro-batch's forward and backward pass."""
        return nullcontext() if last else self.accelerator.no_sync(self.module)

    def backward(self, loss: torch.Tensor) -> None:
        # Every strategy averages over the ranks, and a sum is wanted.
        self.accelerator.backward(loss * self.accelerator.num_processes)

    def update(self, lr: float, loss: torch.Tensor) -> torch.Tensor:
        """Clip and step, unless the loss or the gradient is not finite. Returns the gradient's norm.

        The optimizer decides on the device, so the host need not wait for either number.
        """
        norm = self._clip(self._recipe.max_grad_norm or math.inf)
        self._set_lr(lr)
        if self.dtype != torch.float16:  # whose scaler does the same
            self._plain_optimizer.found_inf = 1 - (loss.isfinite() & norm.isfinite()).float()  # type: ignore[attr-defined]
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def _clip(self, limit: float) -> torch.Tensor:
        if self.sharded or self.dtype == torch.float16:
            return self._whole(self.accelerator.clip_grad_norm_(self.parameters.values(), limit))
        norm = torch.nn.utils.get_total_norm([each.grad for each in self.parameters.values() if each.grad is not None])
        # The optimizer divides by this as it reads the gradients, which saves a pass over them.
        self._plain_optimizer.grad_scale = ((norm + 1e-6) / limit).clamp(min=1)  # type: ignore[attr-defined]
        return norm

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The trained weights, whole and in fp32, one at a time."""
        return ((name, self._whole(parameter.detach())) for name, parameter in self.parameters.items())

    def mean_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """AdamW's running means, whole, one at a time."""
        states = ((name, self._plain_optimizer.state.get(parameter)) for name, parameter in self.parameters.items())
        return ((name, self._whole(state["exp_avg"])) for name, state in states if state)

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _local(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        """Return where this rank's values start in the flattened tensor, and a flat view of them."""
        return 0, tensor.view(-1)

    def shards(self) -> Iterator[Shard]:
        """What this rank holds of the trained weights and of the optimizer's state."""
        for name, parameter in self.parameters.items():
            for part, tensor in {WEIGHT: parameter, **self._plain_optimizer.state.get(parameter, {})}.items():
                yield Shard(name, part, *self._local(torch.as_tensor(tensor).detach()))

    @contextmanager
    def restoring(self, stepped: set[str]) -> Iterator[None]:
        """Around writing into `shards`. `stepped` names the parameters that the optimizer has a state for."""
        for name in stepped:
            moments = {part: torch.zeros_like(self.parameters[name]) for part in MOMENTS}
            self._plain_optimizer.state[self.parameters[name]] = {
                "step": torch.zeros((), device=self.device),
                **moments,
            }
        yield

    def loss_scale(self) -> dict[str, Any] | None:
        return self.accelerator.scaler.state_dict() if self.accelerator.scaler else None

    def restore_loss_scale(self, saved: dict[str, Any]) -> None:
        if scaler := self.accelerator.scaler:
            scaler.load_state_dict(scaler.state_dict() | saved)
