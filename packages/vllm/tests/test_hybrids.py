"""Models with recurrent layers in vLLM's engine, against transformers in float32."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from tileops.core import dispatch, stated_facts
from tileops.core.program import programs_for
from tileops.linear_attention import GDNDecodeFwdOp, GDNFwdOp, KDADecodeFwdOp, KDAFwdOp
from tileops.mamba import CausalConv1dUpdateFwdOp, Mamba2FwdOp, SSDRecurrentFwdOp
from tileops.norm import GatedRMSNormFwdOp

EXACT = 1e-4
GDN = {CausalConv1dUpdateFwdOp, GDNFwdOp, GDNDecodeFwdOp, GatedRMSNormFwdOp}
MAMBA2 = {CausalConv1dUpdateFwdOp, Mamba2FwdOp, SSDRecurrentFwdOp, GatedRMSNormFwdOp}
OPS = {
    "qwen3_5_text": GDN,
    "qwen3_next": GDN,
    "kimi_linear": {CausalConv1dUpdateFwdOp, KDAFwdOp, KDADecodeFwdOp, GatedRMSNormFwdOp},
    "nemotron_h": MAMBA2,
    "granitemoehybrid": MAMBA2,
    "falcon_h1": MAMBA2 - {GatedRMSNormFwdOp},
    "lfm2": {CausalConv1dUpdateFwdOp},
}
ONE_OF_EACH = ("qwen3_5_text", "kimi_linear", "nemotron_h", "lfm2")
ALL_RECURRENT = {
    "qwen3_5_text": {"layer_types": ["linear_attention"] * 2},
    "nemotron_h": {"layers_block_type": ["mamba", "mamba", "mlp"]},
}


@pytest.fixture
def tiny(tiny):
    """transformers saves Kimi Linear's dense blocks under the name that its checkpoint gives the experts."""
    from safetensors.torch import load_file, save_file

    def make(kind, **changes):
        model = tiny(kind, **changes)
        file = model.folder / "model.safetensors"
        if kind == "kimi_linear":
            save_file(
                {k.replace("block_sparse_moe", "mlp"): v.clone() for k, v in load_file(file).items()}, file
            )
        return model

    return make


@pytest.fixture
def ran(vllm, monkeypatch):
    """How often each op of a recurrent layer has been called."""
    counts = Counter()

    def counting(call):
        def __call__(self, *inputs):
            counts[type(self)] += 1
            return call(self, *inputs)

        return __call__

    for op in set.union(*OPS.values()):
        monkeypatch.setattr(op, "__call__", counting(op.__call__))
    return counts


@pytest.fixture
def steps(vllm, monkeypatch):
    """For each call of a mixer, the slots of its decodes, and for each group of prefills, which continue."""
    from tileops.vllm.mixer import Mixer

    seen, run = [], Mixer.run

    def noting(self, x, gates, pools, step, out):
        seen.append((step.decode_slots.tolist(), [one.is_continued.tolist() for one in step.prefills]))
        run(self, x, gates, pools, step, out)

    monkeypatch.setattr(Mixer, "run", noting)
    return seen


@pytest.fixture
def hybrid(engine):
    """Starts an engine, and leaves it to vLLM to make a page of attention as large as a layer's states."""
    return lambda model, *given, **settings: engine(model.folder, *given, block_size=None, **settings)


def layers_of(llm):
    from tileops.vllm.recurrent import TileopsRecurrent

    (model,) = llm.apply_model(lambda model: model)
    return [layer for layer in model.modules() if isinstance(layer, TileopsRecurrent)]


@pytest.mark.parametrize("kind", OPS)
def test_chunked_prefill_beside_decodes(kind, tiny, hybrid, prompts, complete, error, log, ran, steps):
    model = tiny(kind)
    with hybrid(model) as llm:
        ran.clear()
        steps.clear()
        outputs = complete(llm, prompts(9, 90, 1, 2), tokens=6)
        assert f"{len(layers_of(llm))} recurrent layer" in log[0].partition("No layer is fused")[0]
    assert ("has GEMMs of its own" in log[0]) == (kind == "kimi_linear")
    assert set(ran) == OPS[kind]
    assert any(decodes and prefills == [[True]] for decodes, prefills in steps)
    assert any(set(group) == {True, False} for _, prefills in steps for group in prefills)
    assert error(outputs, model) < EXACT


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_prefix_caching(kind, tiny, hybrid, prompts, complete, error):
    model = tiny(kind)
    long, tail = prompts(300, 7)
    with hybrid(model, max_model_len=512, max_num_batched_tokens=512) as llm:
        first = complete(llm, [long])
        second = complete(llm, [long + tail, long + tail[:1]])
    assert all(output.num_cached_tokens >= 256 for output in second)
    assert error(first + second, model) < EXACT


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_a_new_prompt_ignores_what_its_block_held(kind, tiny, hybrid, prompts, complete, error, monkeypatch):
    """Also one of a single token, which looks like a decode. Here they run two at a time."""
    from tileops.vllm.mixer import Mixer

    run, groups = Mixer.run, []

    def on_stale_blocks(self, x, gates, pools, step, out):
        for pool in pools if not groups else ():
            pool[1:] = torch.nan
        groups.append(len(step.prefills))
        run(self, x, gates, pools, step, out)

    monkeypatch.setattr("tileops.vllm.states.MOST_PREFILLS", 2)
    model = tiny(kind, **ALL_RECURRENT[kind])
    with hybrid(model, enable_prefix_caching=False) as llm:
        monkeypatch.setattr(Mixer, "run", on_stale_blocks)
        outputs = complete(llm, prompts(1, 2, 7))
    assert groups[0] == 2
    assert error(outputs, model) < EXACT


def test_preemption(tiny, hybrid, prompts, complete, error):
    model = tiny("nemotron_h")
    with hybrid(model, num_gpu_blocks_override=6, max_model_len=256, enable_prefix_caching=False) as llm:
        outputs = complete(llm, prompts(125, 124), tokens=12)
        assert sum(one.value for one in llm.get_metrics() if one.name == "vllm:num_preemptions") > 0
    assert error(outputs, model) < EXACT


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_padded_step(kind, tiny, hybrid, prompts, complete, error, steps, monkeypatch):
    """The runner prepares each step as for a full CUDA graph of four, and then runs it without one."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    choose, prepare = model_runner.dispatch_cg_and_sync_dp, MambaHybridModelState.prepare_attn
    addresses = set()

    def padded(*arguments, **named):
        step, *rest = choose(*arguments, **named)
        return replace(step, num_tokens=step.num_tokens + -step.num_tokens % 4, num_reqs=4), *rest

    def as_for_a_graph(self, batch, mode, *arguments, **named):
        metadata = prepare(self, batch, CUDAGraphMode.FULL, *arguments, **named)
        if len(slots := metadata[layer.prefix].decode_slots):
            addresses.add(slots.data_ptr())
        return metadata

    model = tiny(kind)
    with hybrid(model) as llm:
        layer = layers_of(llm)[0]
        monkeypatch.setattr(model_runner, "dispatch_cg_and_sync_dp", padded)
        monkeypatch.setattr(MambaHybridModelState, "prepare_attn", as_for_a_graph)
        outputs = complete(llm, prompts(40, 3))
        assert not any(pool[0].any() for pool in layer.kv_cache)  # Attention may read block 0.
    assert any(len(decodes) == 4 and decodes.count(-1) == 2 for decodes, _ in steps)
    assert len(addresses) == 1
    assert error(outputs, model) < EXACT


def test_a_dummy_prefill_leaves_the_pools_alone(vllm):
    """The sequences of vLLM's dummy steps all have block 0, and their inputs may be anything."""
    from tileops.transformers.decoder.rules import Conv
    from tileops.vllm.mixer import Mixer, StateSpace
    from tileops.vllm.states import Prefills, Step

    ones, pools = torch.ones(1), [torch.zeros(2, 24, 3), torch.zeros(2, 1, 8, 8)]
    mixer = Mixer(Conv(torch.ones(24, 1, 4), None, "silu"), StateSpace(-ones, ones, ones, 8, 1, 8))
    for block in 0, 1:
        prefills = Prefills.of(0, 5, torch.tensor([0, 5]), torch.tensor([5]), torch.tensor([block]))
        step = Step(torch.empty(0, dtype=torch.int32), (prefills,))
        mixer.run(torch.ones(5, 24), [torch.full((5, 1), torch.nan)], pools, step, torch.empty(5, 8))
        assert [pool.flatten(1).any(1).tolist() for pool in pools] == [[False, block == 1]] * 2


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "granitemoehybrid", "lfm2"])
def test_compiled_in_bfloat16(kind, tiny, hybrid, prompts, complete, error, log):
    """Granite's states are then in bfloat16 too."""
    model = tiny(kind)
    compiled = {"mode": 3, "backend": "inductor", "cudagraph_mode": "NONE", "compile_sizes": []}
    settings = {"enforce_eager": False, "compilation_config": compiled, "dtype": "bfloat16"}
    with hybrid(model, **settings, mamba_ssm_cache_dtype="float32" if "qwen" in kind else "auto") as llm:
        outputs = complete(llm, prompts(40, 3)) + complete(llm, prompts(1))
    assert "runs 1 attention layer, 1 recurrent layer" in log[0]
    assert error(outputs, model) < 2 * error(outputs, model, of=tiny(kind).bfloat16())


@pytest.mark.parametrize("kind", [*ONE_OF_EACH, "granitemoehybrid"])
def test_tensor_parallelism(kind, tiny, hybrid, prompts, complete, error):
    """Granite has one group, so its norm spans the ranks, and stays vLLM's."""
    model = tiny(kind)
    with hybrid(model, tensor_parallel_size=2) as llm:
        outputs = complete(llm, prompts(40, 3))
        layers = 2 if kind == "kimi_linear" else 1
        norms = 0 if kind in ("lfm2", "granitemoehybrid") else layers
        assert llm.collective_rpc("count_recurrent_parts") == [(layers, norms)] * 2
    assert error(outputs, model) < EXACT


def test_the_other_layout_of_the_convolutions_states(tiny, hybrid, prompts, complete, error, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.layers.mamba.mamba_utils.get_conv_state_layout", lambda: "DS")
    model = tiny("qwen3_5_text")
    with hybrid(model) as llm:
        outputs = complete(llm, prompts(40, 3))
        assert layers_of(llm)[0].kv_cache[0].shape[1:] == (192, 3)
    assert error(outputs, model) < EXACT


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # FlashInfer's, which that class imports.
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_model_that_qwen3_5_has_on_a_gpu(
    ranks, tiny, hybrid, prompts, complete, error, ran, log, monkeypatch
):
    """On NVIDIA's GPUs vLLM has another class for it, which brings norms of its own."""
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5ForCausalLM

    def add_and_norm(x, residual, weight, eps):  # vLLM's kernel for this takes only 16 bits.
        return torch.rms_norm(x if residual is None else residual.add_(x), weight.shape, 1 + weight, eps)

    monkeypatch.setattr("vllm.models.qwen3_5.nvidia.model.gemma_add_rms_norm", add_and_norm)
    monkeypatch.setattr(
        "vllm.model_executor.models.registry._try_load_model_cls", lambda *_: Qwen3_5ForCausalLM
    )
    monkeypatch.setattr("vllm.models.qwen3_5.nvidia.model.flashinfer_trtllm_fused_allreduce_norm", None)
    model = tiny("qwen3_5_text")
    with hybrid(model, tensor_parallel_size=ranks) as llm:
        outputs = complete(llm, prompts(40, 3))
        assert llm.collective_rpc("count_fused_mlps") == [2] * ranks
    assert ranks > 1 or (set(ran) == GDN and "2 MLP layers" in log[0])
    assert error(outputs, model) < EXACT


def test_new_weights(tiny, hybrid, prompts, complete, error):
    before, after = tiny("granitemoehybrid"), tiny("granitemoehybrid", seed=1)
    with hybrid(before) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(after.folder)})
        outputs = complete(llm, prompts(20))
    assert error(outputs, after) < EXACT


NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 1}
WHOLE_PROMPTS = {
    "enable_chunked_prefill": False,
    "enable_prefix_caching": True,
    "max_num_batched_tokens": 128,
}
HALF = {"dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "reason"),
    [
        ("qwen3_5_text", {}, {"speculative_config": NGRAM}, "speculative decoding rolls states back"),
        ("qwen3_5_text", {}, {"gdn_prefill_backend": "triton"}, "another recurrent backend is chosen"),
        ("lfm2", {}, {"runner": "pooling"}, "the model does not generate"),
        ("lfm2", {}, WHOLE_PROMPTS, "prefix caching is on without chunked prefill"),
        ("qwen3_5_text", {}, {"use_replayssm": True}, "ReplaySSM is on"),
        ("qwen3_5_text", {"linear_allow_neg_eigval": True}, {}, "its beta goes up to 2"),
        (
            "qwen3_next",
            {},
            HALF,
            "its states are in torch.bfloat16, and ours need --mamba-ssm-cache-dtype float32",
        ),
        (
            "lfm2",
            {},
            HALF | {"mamba_cache_dtype": "float32"},
            "its convolution's states are in torch.float32",
        ),
        (
            "nemotron_h",
            {"ssm_state_size": 12},
            {},
            "ours need a state of multiples of 8, up to 256 for keys and 512 for values",
        ),
    ],
)
def test_what_stays_vllms(kind, changes, settings, reason, tiny, hybrid, log, monkeypatch):
    """The engine stops once the model is loaded, since vLLM's own kernels for these layers need a GPU."""
    from tileops.vllm import loading

    finish, modules = loading._Loading.finish, set()

    def and_stop(self, model):
        finish(self, model)
        modules.update(type(one).__module__ for one in model.modules())
        raise InterruptedError

    monkeypatch.setattr(loading._Loading, "finish", and_stop)
    with pytest.raises(InterruptedError), hybrid(tiny(kind, **changes), **settings):
        pass
    assert log[0].startswith("tileops runs")
    assert f"1 recurrent layer ({reason})" in log[0]
    assert "tileops.vllm.recurrent" not in modules


def test_the_log_names_a_norm_that_stays(tiny, hybrid, prompts, complete, error, log, ran, monkeypatch):
    monkeypatch.setattr("tileops.vllm.recurrent._MOST_NORM_WIDTH", 128)
    model = tiny("granitemoehybrid")
    with hybrid(model) as llm:
        outputs = complete(llm, prompts(9))
    assert log == [
        "tileops runs 1 attention layer, 1 recurrent layer, 9 linear layers. "
        "No layer is fused: GraniteMoeHybridForCausalLM has no fused layers. "
        "vLLM keeps 1 norm layer (it is wider than 128). TILEOPS_VLLM=0 turns it off."
    ]
    assert set(ran) == MAMBA2 - {GatedRMSNormFwdOp}
    assert error(outputs, model) < EXACT


@pytest.mark.parametrize("kind", [*ONE_OF_EACH, "granitemoehybrid"])
def test_no_kernel_compiles_after_start_up(kind, tiny, hybrid, allocations):
    """Steps of random shapes, on pools with vLLM's strides, launch only programs that start-up asked for."""
    from tileops.vllm import recurrent, warmup
    from tileops.vllm.states import Prefills, Step

    built = set()

    @contextmanager
    def compiling(facts):
        with programs_for(facts) as programs:
            yield
        built.update(programs)

    with hybrid(tiny(kind), compiling, dtype="bfloat16") as llm:
        layer = layers_of(llm)[0]
        pools = recurrent._as_pools(layer.kv_cache)
        assert not any(pool[at].data_ptr() % 16 for pool in pools for at in (0, 1))
        norms = [one.gated_norm() for one in layer.children() if isinstance(one, recurrent.TileopsNorm)]
    mixer, norms = warmup.on_meta((layer.mixer(), norms))
    blocks = 10**6
    pools = [
        torch.empty_strided((blocks, *pool.shape[1:]), pool.stride(), dtype=pool.dtype, device="meta")
        for pool in pools
    ]
    widths = [pools[0].shape[1], *layer.gate_widths()]
    outputs = pools[-1][0, ..., 0].numel()

    draw = random.Random(0)
    with torch.no_grad(), programs_for(stated_facts(90)) as launched, dispatch.eager(), allocations() as seen:
        for _ in range(100):
            decodes, prefills = int(1024 ** draw.random()) - 1, int(64 ** draw.random())
            tokens = decodes + prefills + int(8192 ** draw.random()) - 1
            x, *gates = warmup.blank(torch.bfloat16, tokens, sum(widths)).split_with_sizes(widths, -1)
            _, lengths, offsets = warmup.blank_sequences(prefills, 1)
            group = Prefills.of(decodes, tokens, offsets, lengths, lengths)
            out = x.new_empty(tokens, outputs)
            mixer.run(x, gates, pools, Step(warmup.blank(torch.int32, decodes), (group,)), out)
            for norm in norms:
                norm(out, x[:, :outputs])
    assert len(set(launched)) >= 2 + 3 * (mixer.rule is not None) + len(norms)
    assert set(launched) - built == set()
    assert 0 < seen.most < pools[0].numel() // 4  # An op copies a pool whose strides it does not take.
