"""What torch.compile and CUDA graphs need of the plugin, and that no kernel compiles after start-up."""

import random
from contextlib import contextmanager
from itertools import product

import pytest
import torch

from tileops.core import dispatch, stated_facts
from tileops.core.program import programs_for

COMPILED = {
    "enforce_eager": False,
    "compilation_config": {"mode": 3, "backend": "inductor", "cudagraph_mode": "NONE", "compile_sizes": []},
}


@pytest.mark.parametrize(("kind", "is_fused"), [("qwen3", True), ("llama", True), ("qwen3", False)])
def test_compiled(kind, is_fused, tiny, engine, prompts, complete, error, monkeypatch):
    """One graph, traced at one size and without guards, serves every size. It is split at each attention."""
    from vllm.compilation.counter import compilation_counter

    if not is_fused:
        monkeypatch.setattr("tileops.vllm.binding.ARCHITECTURES", ())
    model = tiny(kind)
    expected = compilation_counter.expect(num_graphs_seen=1, num_piecewise_capturable_graphs_seen=3)
    with expected, engine(model.folder, dtype="bfloat16", **COMPILED) as llm:
        outputs = complete(llm, prompts(40, 3)) + complete(llm, prompts(1))
    assert error(outputs, model) < 2 * error(outputs, model, of=tiny(kind).bfloat16())


def test_a_stored_graph(tiny, engine, prompts, complete, error):
    from vllm import envs
    from vllm.compilation.counter import compilation_counter

    model = tiny()
    for loaded in 0, 1:
        envs.environment_variables.pop("TILEOPS_VLLM_LAYERS", None)  # As in a new process.
        with (
            compilation_counter.expect(num_aot_artifacts_loaded=loaded),
            engine(model.folder, **COMPILED) as llm,
        ):
            assert error(complete(llm, prompts(9)), model) < 1e-4


def test_the_compile_cache_knows_what_is_ours(tiny, engine, monkeypatch):
    from vllm import envs

    folder, keys = tiny().folder, []
    for architectures in ("Qwen3ForCausalLM",), ("Qwen3ForCausalLM",), ():
        envs.environment_variables.pop("TILEOPS_VLLM_LAYERS", None)
        stock = envs.compile_factors()
        monkeypatch.setattr("tileops.vllm.binding.ARCHITECTURES", architectures)
        with engine(folder):
            keys.append(envs.compile_factors())
    assert stock != keys[0] == keys[1] != keys[2] != stock


def test_steps_read_persistent_buffers(tiny, engine, prompts, complete, monkeypatch):
    """A CUDA graph replays the addresses that it captured."""
    from tileops.vllm.attention import Settings
    from tileops.vllm.fused import FusedLayer

    tables, slots = set(), set()
    attend, queries = Settings.attend, FusedLayer.queries

    def noting_tables(self, query, pages, step, output):
        tables.add(tuple(tensor.data_ptr() for tensor in step[1:]))
        attend(self, query, pages, step, output)

    def noting_slots(self, x, positions, pages, given):
        slots.add((positions.data_ptr(), given.data_ptr(), len(given) == len(x)))
        return queries(self, x, positions, pages, given)

    with engine(tiny().folder) as llm:
        monkeypatch.setattr(Settings, "attend", noting_tables)
        monkeypatch.setattr(FusedLayer, "queries", noting_slots)
        complete(llm, prompts(40, 3, 1))
    assert len(tables) == len(slots) == 1


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_no_step_copies_the_cache(cache_dtype, tiny, engine, allocations):
    """An op copies an input whose strides its kernel does not take. This is each of vLLM's layouts."""
    from vllm.v1.kv_cache_interface import KVCacheLayout

    from tileops.vllm import attention, warmup

    with engine(tiny().folder, dtype="bfloat16", kv_cache_dtype=cache_dtype) as llm:
        (layer,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn)
        dtype = layer.kv_cache.dtype
    fused, settings, layer.cache_scales = warmup.on_meta(
        (layer.fused, layer.impl.settings, layer.cache_scales)
    )
    for layout, tokens in product(KVCacheLayout, (2, 100)):
        shape = 3, 10_000, 2, 16, 128
        caches = torch.empty_permuted(shape, layout.stride_order, dtype=dtype, device="meta")
        pages = layer.pages(caches[1])
        x, slots = warmup.blank(torch.bfloat16, tokens, 128), warmup.blank(torch.int64, tokens)
        with torch.no_grad(), programs_for(stated_facts(90)), dispatch.eager(), allocations() as seen:
            q = fused.queries(x, slots, pages, slots)
            pages.write(q[:, :2], q[:, 2:], slots)
            step = attention.Metadata(tokens, *warmup.blank_sequences(2, 64))
            settings.attend(q, pages, step, torch.empty_like(q))
        assert 0 < seen.most < pages.keys.numel() // 4, layout


def test_a_padded_step(tiny, engine, prompts, complete, error, monkeypatch):
    """The runner pads tokens and requests as it does for CUDA graphs, and then runs the step without one."""
    from dataclasses import replace

    from vllm.v1.worker.gpu import model_runner

    dispatch, padding = model_runner.dispatch_cg_and_sync_dp, []

    def padded(*arguments, **named):
        step, *rest = dispatch(*arguments, **named)
        padding.append(-step.num_tokens % 8)
        return replace(step, num_tokens=step.num_tokens + padding[-1], num_reqs=4), *rest

    model = tiny("qwen3_moe")
    with engine(model.folder) as llm:
        monkeypatch.setattr(model_runner, "dispatch_cg_and_sync_dp", padded)
        outputs = complete(llm, prompts(40, 3))
    assert any(padding)
    assert error(outputs, model) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3_moe", "phi3"])
def test_no_kernel_compiles_after_start_up(kind, tiny, engine, monkeypatch):
    """At a real model's sizes, steps of random shapes launch only programs that start-up has asked for."""
    from tileops.vllm import attention, linear, warmup

    built, most_tokens, most_requests = set(), 2048, 256

    @contextmanager
    def compiling(facts):
        with programs_for(facts) as programs:
            yield
        built.update(programs)

    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
    model = tiny(kind, **sizes, num_hidden_layers=1, mlp_only_layers=[], max_position_embeddings=4096)
    settings = {"max_num_batched_tokens": most_tokens, "max_num_seqs": most_requests, "max_model_len": 4096}
    # vLLM's own warm-up would be at those sizes, and so take minutes here.
    monkeypatch.setattr("vllm.v1.worker.cpu_worker.CPUWorker._should_warm_up_model", lambda self: False)
    with engine(model.folder, compiling, dtype="bfloat16", kv_cache_memory_bytes=2**24, **settings) as llm:
        llm.collective_rpc(lambda worker: worker.model_runner._dummy_run(1) and None)
        (served,) = llm.apply_model(lambda model: model)
        (layer,) = [one for one in served.modules() if isinstance(one, attention.TileopsAttention)]
        linears = [served.lm_head] if layer.fused else linear.layers_of(served)
        weights = warmup.on_meta([linear.kernel_of(one).weights(one, None) for one in linears])
        fused, pages, settings = warmup.on_meta(
            (layer.fused, layer.pages(layer.kv_cache), layer.impl.settings)
        )
    assert (fused is not None) == (kind == "qwen3_moe")

    draw = random.Random(0)
    with torch.no_grad(), programs_for(stated_facts(90)) as launched:
        for _ in range(300):
            tokens = int(most_tokens ** draw.random())
            requests = min(int(most_requests ** draw.random()), tokens)
            x, slots = warmup.blank(torch.bfloat16, tokens, 2048), warmup.blank(torch.int64, tokens)
            q = x.view(tokens, 16, 128)
            if fused is None:
                _, k, v = x.new_empty(tokens, 24, 128).split([16, 4, 4], 1)
                pages.write(k, v, slots)
            else:
                fused.queries(x, slots, pages, slots)
                fused.finish(x, x)
            step = attention.Metadata(tokens, *warmup.blank_sequences(requests, 256))
            settings.attend(q, pages, step, torch.empty_like(q))
            for one in weights:
                linear.multiply(one, x.new_empty(tokens, one.weight.shape[1]))
    assert len(launched) > 10
    assert set(launched) - built == set()
