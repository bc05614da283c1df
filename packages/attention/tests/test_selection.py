"""Which programs a call launches on Hopper, on both sides of the thresholds that prevent cliffs."""

import pytest
import torch

from tileops import attention
from tileops.core import building_for, dispatch, stated_facts
from tileops.core.program import dry_launches, programs_for
from tileops.testing.memory import Watch


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return meta(*shape, dtype=torch.int32)


def attend(layout, batch, queries, keys, heads=8, kv_heads=1, size=128, **params):
    q, k = meta(batch, queries, heads, size), meta(batch, keys, kv_heads, size)
    offsets = indices(batch + 1)
    if layout == "dense":
        attention.dense_attention(q, k, k, **params)
    elif layout == "packed":
        attention.varlen_attention(
            q.flatten(0, 1), k.flatten(0, 1), k.flatten(0, 1), offsets, offsets, **params
        )
    else:
        cache, table = k.view(-1, 16, kv_heads, size), indices(batch, keys // 16)
        attention.paged_attention(q.flatten(0, 1), cache, cache, table, indices(batch), offsets, **params)


def launched(*sizes, **params):
    """The arguments of each launch, by its program's name."""
    with building_for(stated_facts(90), compile=False), dry_launches() as log:
        attend(*sizes, **params)
    return {repr(program).partition("(")[0]: arguments for program, arguments in log}


@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
def test_few_queries_on_long_keys_fill_the_gpu(layout):
    by_head, packed = [(9, 16), (128, 16), (129, 8)], [(9, 64), (128, 16), (129, 13)]
    for queries, splits in *(packed if layout == "paged" else by_head), (1000, 2):
        assert launched(layout, 1, queries, 32768)["forward_wgmma"][-1] == splits
    assert "merge_splits" in launched(layout, 1, 9, 768)
    assert "merge_splits" not in launched(layout, 1, 9, 752)
    assert "merge_splits" not in launched(layout, 1, 1100, 32768)
    assert "merge_splits" not in launched(layout, 1, 9, 32768, is_causal=True, window_size_left=127)


def test_a_lone_sequence_launches_no_decode_kernel_beside_its_prefill():
    assert "split_kv" not in launched("paged", 1, 9, 32768)
    assert "split_kv" in launched("paged", 1, 8, 262144)
    assert "split_kv" in launched("paged", 2, 9, 262144)


def test_a_small_paged_batch_launches_no_decode_kernel_either():
    assert set(launched("paged", 8, 5, 64, 24, 3)) == {"forward_wgmma"}
    assert "split_kv" in launched("paged", 128, 5, 64, 24, 3)
    assert "split_kv" in launched("paged", 8, 5, 32768, 24, 3)


@pytest.mark.parametrize(("kv_heads", "tokens", "splits"), [(4, 4096, 2), (1, 2048, 16), (8, 16384, 1)])
def test_the_backward_pass_splits_the_groups_of_few_kv_heads(kv_heads, tokens, splits):
    q, k = meta(1, tokens, 16 * kv_heads, 128).requires_grad_(), meta(1, tokens, kv_heads, 128)
    with building_for(stated_facts(90), compile=False), dry_launches() as log:
        attention.dense_attention(q, k, k, is_causal=True).backward(q.detach())
    assert {arguments[-1] for program, arguments in log if "backward_wgmma" in repr(program)} == {splits}


def test_any_paged_prefill_compiles_what_a_prefix_cache_hit_needs():
    with programs_for(stated_facts(90)) as of_a_prompt:
        attend("paged", 1, 4096, 4096)
    with programs_for(stated_facts(90)) as of_a_hit:
        attend("paged", 1, 9, 32768)
    assert set(of_a_hit) == set(of_a_prompt)


def test_a_large_group_decodes_up_to_8_queries():
    assert "split_kv" in launched("dense", 1, 8, 32768, 64, 4)
    assert "split_kv" not in launched("dense", 1, 9, 32768, 64, 4)


def test_a_tiny_dense_batch_decodes_up_to_16_queries():
    assert "split_kv" in launched("dense", 4, 16, 512, 64, 4)
    for sizes in (5, 16, 512), (1, 17, 512), (4, 16, 513):
        assert "split_kv" not in launched("dense", *sizes, 64, 4)


@pytest.mark.parametrize(("batch", "tokens", "heads", "size"), [(64, 64, 32, 128), (256, 50, 12, 64)])
def test_many_short_sequences_take_the_prefill_kernel(batch, tokens, heads, size):
    q = meta(batch, tokens, heads, size)
    (choice,) = dispatch.explain(attention.GQADenseFwdOp(), q, q, q)
    assert (choice.key, choice.kernel.config.tile_rows) == ("forward_wgmma", 128)
    for few in q[:1], q[:, :16]:
        assert dispatch.explain(attention.GQADenseFwdOp(), few, few, few)[0].key == "split_kv"


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "keys", "key"),
    [
        (32, 1, 128, 256, "latent_wgmma"),
        (8, 1, 128, 8192, "latent_wgmma"),
        (64, 1, 16, 4096, "split_kv"),
        (64, 2, 16, 4096, "latent_wgmma"),
        (128, 1, 32, 2048, "latent_wgmma"),
    ],
)
def test_latent_attention(batch, queries, heads, keys, key):
    places = indices(batch, keys // 64), indices(batch), indices(batch + 1)
    inputs = meta(batch * queries, heads, 576), meta(99, 64, 576), *places
    assert dispatch.explain(attention.MLAPagedFwdOp(), *inputs)[0].key == key


@pytest.mark.parametrize(
    ("size", "params", "key"),
    [
        (128, {}, "backward_wgmma"),
        (128, {"deterministic": False}, "backward_fused"),
        (128, {"deterministic": False, "softcap": 5.0}, "backward_wgmma"),
        (256, {"deterministic": False}, "backward_wgmma"),
    ],
    ids=str,
)
def test_only_a_call_that_asks_for_it_gives_up_equal_bits(size, params, key):
    q = meta(2, 300, 4, size).requires_grad_()
    with building_for(stated_facts(90), compile=False), dispatch.recording() as choices:
        attention.dense_attention(q, q, q, **params).backward(q.detach())
    assert choices[-1].key == key


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_keys_beside_values_are_used_in_place(dtype):
    caches = meta(999, 8, 16, 256, dtype=dtype).transpose(1, 2).split(128, -1)
    q, k, v = meta(4096, 48, 128).split([32, 8, 8], 1)
    scales = None if dtype == q.dtype else meta(2, dtype=torch.float32)
    slots, places, out = (
        meta(4096, dtype=torch.int64),
        (indices(4, 99), indices(4), indices(5)),
        meta(*q.shape),
    )
    with (
        building_for(stated_facts(90), compile=False),
        dispatch.recording() as choices,
        dispatch.eager(),
        Watch() as watch,
    ):
        attention.write_kv_cache(k, v, *caches, slots, cache_scales=scales)
        assert attention.paged_attention(q, *caches, *places, cache_scales=scales, out=out) is out
    assert not watch.moved
    assert watch.allocated < out.nbytes // 4
    assert choices[-1].key == "forward_wgmma"
