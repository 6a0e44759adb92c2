"""The fast path against the stock models and torch's own functions. test_selftest.py does the like on a GPU."""

import copy
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from prefect_finetune.engine import loop
from prefect_finetune.engine.fast import attention, products, states
from prefect_finetune.engine.fast.adapters import fuse_adapters
from prefect_finetune.engine.fast.dropout import drop
from prefect_finetune.engine.fast.loss import losses_for_logits, token_losses
from prefect_finetune.engine.lifetimes import Lifetimes
from prefect_finetune.engine.rounding import losses_of_first_rows
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import Interrupted
from prefect_finetune.kinds.chat.engine import decoding
from prefect_finetune.kinds.chat.engine import packing as language
from prefect_finetune.kinds.classify.engine import packing as classifier
from prefect_finetune.launch.engine import environment
from prefect_finetune.planning.memory import HEAD_ROWS
from prefect_finetune.spec.jobs import Progress
from prefect_finetune.spec.plans import Layout
from tests.support.bench import history, needs_gpus, run_here, weights
from tests.support.language import FACT_ROWS, make_language_model

PAD = 1
PRECISIONS = ["fp32", "bf16"]
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": PAD}
SIZES |= {"intermediate_size": 48, "initializer_range": 0.15, "bos_token_id": 2, "eos_token_id": 3}
MODERN = {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}
FAMILIES = [
    *((kind, {}) for kind in ("bert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet", "gpt_neox")),
    ("distilbert", {"hidden_dim": 48}),
    ("modernbert", MODERN | {"classifier_pooling": "cls"}),
    ("modernbert", MODERN | {"classifier_pooling": "mean"}),
    ("llama", {"num_key_value_heads": 2}),
]


def strategy_on(precision):
    AcceleratorState._reset_state(reset_partial_state=True)
    return Strategy(Accelerator(cpu=True), Layout(strategy="single", precision=precision, micro_batch_tokens=1))


def build(kind, family, changes):
    torch.manual_seed(0)
    stock = kind.from_config(AutoConfig.for_model(family, **SIZES | changes)).eval()
    if family == "distilbert":  # away from the ReLU's corner, where rounding switches a whole gradient on or off
        stock.pre_classifier.bias.data += 3
    return stock, copy.deepcopy(stock)


def rows_of(lengths):
    """Some hold the padding token as text, and one ends in it."""
    rows = [np.random.RandomState(length).randint(2, 50, size=length) for length in lengths]
    rows[0][2] = rows[-1][-1] = PAD
    return rows


def assert_same(precision, fast, found, stock, expected):
    """The stock side is in fp32, and the error is relative to the whole tensor."""
    pulls = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    for logits in (found, expected):
        (logits * pulls).sum().backward()
    gradients = [
        torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad])
        for network in (fast, stock)
    ]
    for one, other in ((found, expected), gradients):
        assert (one - other).norm() / other.norm() < {"fp32": 1e-5, "bf16": 0.05}[precision]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("lengths", [(12, 15, 9), (70, 1, 5, 23)], ids=["even", "uneven"])
@pytest.mark.parametrize(("family", "changes"), FAMILIES)
def test_a_classifiers_logits_and_gradients_are_the_stock_models(family, changes, lengths, precision):
    strategy, rows = strategy_on(precision), rows_of(lengths)
    stock, fast = build(AutoModelForSequenceClassification, family, changes)
    arrays = {"input_ids": rows} | ({"token_type_ids": [row % 2 for row in rows]} if family == "bert" else {})
    each_alone = [{name: torch.tensor(each[n][None]) for name, each in arrays.items()} for n in range(len(rows))]
    expected = torch.cat([stock(**inputs).logits for inputs in each_alone])

    packer = classifier.start_packing(fast, strategy, max(lengths))
    joined = {name: np.concatenate(each) for name, each in arrays.items()}
    with strategy.autocast():
        found = fast(**packer.inputs(joined, np.array(lengths), strategy.device)).logits

    assert_same(precision, fast, found, stock, expected)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("lengths", [(12, 15, 9), (70, 1, 5, 23)], ids=["even", "uneven"])
def test_mpnets_states_and_gradients_are_the_stock_models_whatever_its_bias_for_distances(lengths, precision):
    strategy = strategy_on(precision)
    rows = rows_of(lengths)
    stock, fast = build(AutoModel, "mpnet", {})
    for network in (stock, fast):
        network.pooler = None
        network.encoder.relative_attention_bias.weight.data *= 10
    expected = torch.cat([stock(input_ids=torch.tensor(row[None]))[0][0] for row in rows])

    assert states.start_packing(fast, strategy, max(lengths)) is None
    with strategy.autocast():
        found = states.token_states(fast, np.concatenate(rows), np.array(lengths), strategy.device)

    assert_same(precision, fast, found, stock, expected)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("lengths", [(12, 15, 9), (70, 1, 5, 23)], ids=["even", "uneven"])
@pytest.mark.parametrize(("family", "changes"), [("gpt_neox", {}), ("llama", {"num_key_value_heads": 2})])
def test_a_language_models_logits_and_gradients_are_the_stock_models(family, changes, lengths, precision):
    strategy, rows = strategy_on(precision), rows_of(lengths)
    stock, fast = build(AutoModelForCausalLM, family, changes)
    wanted = torch.arange(0, sum(lengths), 3)
    expected = torch.cat([stock(input_ids=torch.tensor(row[None])).logits[0] for row in rows])[wanted]

    assert language.start_packing(fast, strategy, max(lengths)) is None
    with strategy.autocast():
        found = language.packed_logits(fast, rows, wanted)

    assert_same(precision, fast, found, stock, expected)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("family", "changes"), [("gpt2", {}), ("mistral", {"num_key_value_heads": 2, "sliding_window": 9})]
)
def test_a_start_that_rows_share_is_computed_once(family, changes, precision):
    strategy, (stock, fast) = strategy_on(precision), build(AutoModelForCausalLM, family, changes)
    prompt, one, other, alone = rows_of((40, 5, 7, 8))
    rows, given = [np.append(prompt, one), alone, np.append(prompt, other), prompt[:30]], []
    expected = torch.cat([stock(input_ids=torch.tensor(row[None])).logits[0] for row in rows])

    assert language.start_packing(fast, strategy, 47) is None
    fast.get_input_embeddings().register_forward_pre_hook(lambda _, ids: given.append(ids[0].numel()))
    with strategy.autocast():
        found = language.packed_logits(fast, rows, torch.arange(len(expected)))
        assert given == [40 + 5 + 7 + 8]

    assert_same(precision, fast, found, stock, expected)


@pytest.mark.parametrize(
    ("family", "changes", "is_plain"),
    [
        ("llama", {}, True),
        ("granite", {"logits_scaling": 4}, False),
        ("gemma3_text", {"final_logit_softcapping": 5.0}, False),
    ],
)
def test_only_a_head_that_has_the_last_word_is_fused_with_the_loss(family, changes, is_plain):
    strategy, (_, network) = (
        strategy_on("fp32"),
        build(AutoModelForCausalLM, family, {"num_key_value_heads": 2} | changes),
    )
    assert language.start_packing(network, strategy, 20) is None
    assert language.head_gives_logits(network, strategy) == is_plain


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
def test_a_head_fused_with_the_loss_is_torchs_and_keeps_no_logits(dtype, tolerance, monkeypatch):
    monkeypatch.setitem(HEAD_ROWS, "cpu", 16)
    torch.manual_seed(0)
    head, kept = torch.nn.Linear(32, 20_000, bias=False).requires_grad_(False), []
    states, truth, pulls = (3 * torch.randn(1, 37, 32)).requires_grad_(), torch.arange(37) * 9, torch.randn(37)
    keeping = torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each.numel()) or each, lambda each: each
    )
    with losses_for_logits(head, truth), torch.autocast("cpu", dtype, enabled=dtype != torch.float32), keeping:
        found = head(states).flatten()
    expected = functional.cross_entropy(head(states)[0], truth, reduction="none")

    gradients = [torch.autograd.grad(losses, states, pulls)[0] for losses in (found, expected)]
    assert all((one - other).norm() / other.norm() < tolerance for one, other in ((found, expected), gradients))
    assert sum(kept) == states.numel()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
def test_a_trained_head_fused_with_the_loss_is_torchs_and_needs_its_logits_once(dtype, tolerance):
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 20_000, bias=False)
    states = (3 * torch.randn(1, 600, 8)).requires_grad_()
    truth = torch.arange(600) * 9
    pulls = torch.randn(600)
    with Lifetimes([head.weight]) as lives:
        with losses_for_logits(head, truth), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            losses = head(states).flatten()
        found = [losses, *torch.autograd.grad(losses, [states, head.weight], pulls)]
    plain = functional.cross_entropy(head(states)[0], truth, reduction="none")
    expected = [plain, *torch.autograd.grad(plain, [states, head.weight], pulls)]

    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() / other.norm() < tolerance
    assert lives.peak < 1.5 * 600 * 20_000 * dtype.itemsize


@pytest.mark.parametrize(("family", "changes"), [("gpt_neox", {}), ("llama", {"num_key_value_heads": 2}), ("gpt2", {})])
def test_packed_writing_gives_what_transformers_writes_for_each_prompt_alone(family, changes):
    strategy, (stock, fast) = strategy_on("fp32"), build(AutoModelForCausalLM, family, changes)
    prompts, ends = [row.tolist() for row in rows_of((9, 30, 1, 17, 4, 12, 25, 6))], [7, 14, 17, 25, 27, 28, 34, 38, 43]
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        written = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, eos_token_id=ends)
        expected.append(written[0, len(prompt) :].tolist())
    assert len(set(map(len, expected))) > 2, "rows must leave at different times"

    assert language.start_packing(fast, strategy, 42) is None
    with torch.no_grad():
        assert (
            decoding.write(fast, prompts, 12, ends, lambda logits, _: logits.argmax(1), 40, strategy.device) == expected
        )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fused_adapters_are_pefts(precision):
    strategy, rows = strategy_on(precision), rows_of((12, 15, 9))
    stock, fast = build(AutoModelForCausalLM, "llama", {})
    for network in (stock, fast):
        torch.manual_seed(0)
        get_peft_model(network, LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False))
    wanted = torch.arange(36)

    fuse_adapters(fast)
    assert language.start_packing(fast, strategy, 15) is None
    assert "forward" in vars(fast.model.layers[0].mlp.up_proj)
    with strategy.autocast():
        found = language.packed_logits(fast, rows, wanted)

    assert_same(precision, fast, found, stock, language.padded_logits(stock, rows, wanted))


def test_a_young_adapter_is_not_rounded_away_in_bf16():
    """Its output is a tenth of a rounding step of the frozen layer's, so peft's sum loses nearly all of it."""
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)).bfloat16()
    get_peft_model(stock, LoraConfig(r=4, lora_alpha=4, target_modules=["0"], init_lora_weights=False))
    stock[0].lora_B["default"].weight.data *= 3e-4
    fuse_adapters(fast := copy.deepcopy(stock))
    rows = torch.randn(2000, 256).bfloat16()
    added = stock[0].lora_B["default"](stock[0].lora_A["default"](rows.float()))

    def share_that_arrives(network):
        with torch.autocast("cpu", torch.bfloat16):
            change = network(rows).float() - network[0].base_layer(rows).float()
        return ((change * added).sum() / added.square().sum()).item()

    assert share_that_arrives(fast) == pytest.approx(1, abs=0.05)
    assert share_that_arrives(stock) < 0.5


def test_the_padded_path_makes_logits_for_the_wanted_tokens_alone():
    stock, network = build(AutoModelForCausalLM, "gemma2", {"num_key_value_heads": 2})
    rows, wanted, shapes = rows_of((12, 15, 9)), torch.tensor([3, 13, 35]), []
    network.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape))
    expected = torch.cat([stock(input_ids=torch.tensor(row[None])).logits[0] for row in rows])[wanted]
    torch.testing.assert_close(language.padded_logits(network, rows, wanted), expected)
    assert shapes == [(1, 3, 50)]


@pytest.mark.parametrize(
    ("family", "changes", "obstacle"),
    [
        ("llama", {"sliding_window": 16}, "its sliding window is only in its mask"),
        ("llama4_text", {"attention_chunk_size": 16}, "it attends in chunks"),
        ("llama4_text", {"floor_scale": 32}, "it scales its attention after 32 tokens"),
    ],
)
def test_what_short_rows_would_not_show_keeps_the_stock_path(family, changes, obstacle):
    _, network = build(AutoModelForCausalLM, family, {"num_key_value_heads": 2, "intermediate_size_mlp": 8} | changes)
    assert obstacle in language.start_packing(network, strategy_on("fp32"), 40)
    assert network.config._attn_implementation == attention.STOCK


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_a_model_that_differs_or_is_unknown_keeps_the_stock_path(family, precision):
    strategy, ids = strategy_on(precision), torch.arange(2, 12)[None]
    stock, odd = build(AutoModelForSequenceClassification, family, {})
    for network in (stock, odd):  # a layer that mixes neighbouring tokens outside the attention
        network.base_model.embeddings.register_forward_hook(lambda _, __, states: states + states.roll(1, dims=1))
    assert classifier.start_packing(odd, strategy, 20) == "packed rows changed its outputs in a trial"
    assert torch.equal(odd(ids).logits, stock(ids).logits)
    unknown, _ = build(AutoModelForSequenceClassification, "albert", {})
    assert classifier.start_packing(unknown, strategy, 20) == "packing is not known to suit albert models"


def test_a_row_without_tokens_keeps_its_place():
    strategy, (stock, fast) = strategy_on("fp32"), build(AutoModelForSequenceClassification, "llama", {})
    packer = classifier.start_packing(fast, strategy, 5)
    logits = fast(**packer.inputs({"input_ids": np.arange(2, 7)}, np.array([0, 2, 0, 3]), strategy.device)).logits
    torch.testing.assert_close(logits[3], stock(torch.arange(4, 7)[None]).logits[0])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("device", "kernel"),
    [
        *(("cpu", name) for name in ("row_by_row", "on_a_grid")),
        *(pytest.param("cuda", name, marks=needs_gpus(1)) for name in ("row_by_row", "on_a_grid", "with_flash")),
    ],
)
def test_attention_drops_the_same_weights_forwards_and_backwards(device, kernel, causal):
    """With one-hot values, the output is the attention's weights themselves."""
    torch.manual_seed(0)
    pack, dtype = attention.Pack([30, 11, 23], torch.device(device)), torch.float16 if device == "cuda" else None
    query, key = torch.randn(2, 64, 8, 64, device=device, dtype=dtype)
    value = torch.eye(64, device=device, dtype=dtype)[:, None].repeat(1, 8, 1).requires_grad_()
    whole, dropped = (
        getattr(attention, kernel)(attention.Rule(causal, 9, 0.05, rate), pack, query, key, value) for rate in (0, 0.25)
    )
    places = np.arange(64)[:, None] - np.arange(64)
    allowed = (pack.owners[:, None] == pack.owners) & (abs(places) <= 9) & ((places >= 0) | (not causal))
    assert np.array_equal((whole[:, 0] > 0).cpu(), allowed)
    assert (dropped > 0).sum() / (whole > 0).sum() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(dropped, whole / 0.75 * (dropped > 0), atol=2e-3, rtol=2e-3)
    dropped.sum().backward()
    torch.testing.assert_close(value.grad[:, :, 0], dropped.sum(dim=0).T, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kernel", ["row_by_row", "on_a_grid"])
@pytest.mark.parametrize(("causal", "reach"), [(False, None), (True, None), (False, 9), (True, 9)])
def test_attention_by_products_is_the_fused_one_with_shared_keys(kernel, causal, reach, monkeypatch):
    torch.manual_seed(0)
    pack, rule = attention.Pack([30, 1, 23], torch.device("cpu")), attention.Rule(causal, reach, 0.3, 0)
    inputs, pulls = [torch.randn(54, heads, 8, requires_grad=True) for heads in (6, 2, 2)], torch.randn(54, 6, 8)
    results = []
    for by_products in (False, True):
        monkeypatch.setattr(attention, "_products_are_faster", lambda _, answer=by_products: answer)
        output = getattr(attention, kernel)(rule, pack, *inputs)
        results.append([output, *torch.autograd.grad(output, inputs, pulls)])
    torch.testing.assert_close(*results)


def test_a_lone_cpu_process_gets_huge_pages_and_the_users_own_tunables_come_last(bench, data, tiny_model, monkeypatch):
    dataset = bench.dataset(data)

    def tunables(**hardware):
        return environment(bench.train_job(dataset, tiny_model, **hardware), {}).get("GLIBC_TUNABLES")

    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    assert [tunables(), tunables(ranks=2), tunables(device="cuda")] == ["glibc.malloc.hugetlb=1", None, None]
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    assert tunables() == "glibc.malloc.hugetlb=1:glibc.malloc.hugetlb=0"


def test_dropout_is_unbiased_and_follows_the_seed():
    values = torch.ones(999, 1001, requires_grad=True)
    first, second = (torch.manual_seed(0) and drop(values, 0.1) for _ in range(2))
    first.sum().backward()
    assert torch.equal(first, second)
    assert not torch.equal(first, drop(values, 0.1))
    assert torch.equal(values.grad, first)
    assert first.mean().item() == pytest.approx(1, abs=1e-3)
    for part in first.flatten()[:999_996].view(-1, 4).T:  # the four that share a draw
        assert (part == 0).float().mean().item() == pytest.approx(0.1, abs=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_in_parts_is_torchs(dtype):
    torch.manual_seed(0)
    logits, truth, pulls = (
        (5 * torch.randn(37, 50_000)).to(dtype).requires_grad_(),
        torch.arange(37) * 9,
        torch.rand(37),
    )
    found, expected = token_losses(logits, truth), functional.cross_entropy(logits.float(), truth, reduction="none")
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses, logits, pulls)[0] for losses in (found, expected)))


def test_reading_a_step_late_changes_nothing_and_stops_in_order(bench, data, tiny_model, monkeypatch):
    job = bench.train_job(bench.dataset(data), tiny_model, max_steps=12)
    expected = bench.run(job)
    monkeypatch.setitem(loop.STEPS_AHEAD, "cpu", 1)
    asked = iter([False] * 6 + [True] * 2)
    monkeypatch.setattr(
        "prefect_finetune.engine.session.Session.stop_requested", property(lambda _: next(asked, False))
    )
    with pytest.raises(Interrupted, match="Stopped after step 8 of 12"):
        bench.run(job)
    result = bench.result(job)
    model = bench.store.load(result["path"])
    assert result["training"]["resumed_from_step"] == 8
    assert history(model) == history(expected)
    torch.testing.assert_close(weights(model), weights(expected), rtol=0, atol=0)
    assert expected.details["training"]["padding_free"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpus(1))])
def test_a_step_that_is_not_finite_changes_no_weight(bench, data, tiny_model, monkeypatch, device):
    backward, calls = Strategy.backward, []

    def spoilt(strategy, loss):
        calls.append(None)
        backward(strategy, loss * (torch.nan if len(calls) == 2 else 1))

    monkeypatch.setattr(Strategy, "backward", spoilt)
    model = bench.store.load(
        run_here(bench.train_job(bench.dataset(data), tiny_model, device=device, max_steps=4), bench.events.append)[
            "path"
        ]
    )
    assert [step["grad_norm"] is None for step in history(model)["steps"]] == [False, True, False, False]
    assert all(tensor.isfinite().all() for tensor in weights(model).values())
    assert "Step 2 gave a non-finite loss or gradient and was skipped" in bench.notes


@pytest.mark.parametrize("precision", [pytest.param(name, marks=needs_gpus(1)) for name in ("fp32", "bf16", "fp16")])
@pytest.mark.parametrize("chat", [False, True])
def test_no_step_makes_the_host_wait_for_the_gpu(bench, data, tiny_model, tiny_lm, chat, precision):
    dataset, model = (bench.conversations(FACT_ROWS * 5), tiny_lm) if chat else (bench.dataset(data), tiny_model)
    job = bench.train_job(
        dataset, model, device="cuda", precision=precision, epochs=1, batch_size=2, lora_rank=4 * chat
    )

    def watch(event):
        if isinstance(event, Progress):
            torch.cuda.set_sync_debug_mode("error" if 8 <= event.done < 15 else "default")

    with warnings.catch_warnings(action="ignore"):
        try:
            assert run_here(job, watch)["training"]["steps"] > 15
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only builds with MKL take this way")
@pytest.mark.parametrize("adapted", [False, True])
def test_products_through_onednn_and_their_gradients_are_torchs(adapted, monkeypatch):
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: True)
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Linear(256, 300), torch.nn.Linear(300, 256, bias=False))
    if adapted:
        stock = get_peft_model(stock, LoraConfig(target_modules=["0"], init_lora_weights=False))
    fuse_adapters(ours := copy.deepcopy(stock))
    products.use_fast_products(ours)
    states, weights = torch.randn(17, 3, 256, requires_grad=True), torch.randn(256, 3, 17).permute(1, 2, 0)

    def results(network):
        output, trained = network(states.transpose(0, 1)), [each for each in network.parameters() if each.requires_grad]
        return [output, *torch.autograd.grad(output, [states, *trained], weights)]

    with torch.profiler.profile() as profile:
        found = results(ours)

    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == (4 if adapted else 6)
    torch.testing.assert_close(found, results(stock), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only builds with MKL take this way")
def test_a_padded_model_and_the_rounding_check_get_those_products_too(bench, tmp_path, monkeypatch):
    base = make_language_model(tmp_path / "base", hidden_size=256, sliding_window=8)
    dataset = bench.conversations(FACT_ROWS)
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: False)
    stock, expected = bench.first_step(dataset, base, packed=False)
    expected_check = losses_of_first_rows(stock.model, stock.train, torch.device("cpu"), torch.bfloat16)

    monkeypatch.setattr(products, "_mkl_is_slow", lambda: True)
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=torch.ops.mkldnn._linear_pointwise) as onednn:
        found_check = losses_of_first_rows(stock.model, stock.train, torch.device("cpu"), torch.bfloat16)
        calls_of_check = onednn.call_count
        fast, found = bench.first_step(dataset, base)

    assert fast.model.padded
    assert 0 < calls_of_check < onednn.call_count
    torch.testing.assert_close(found_check, expected_check)
    assert found == pytest.approx(expected)
    gradients = [[each.grad for each in side.model.network.parameters()] for side in (fast, stock)]
    torch.testing.assert_close(*gradients)
