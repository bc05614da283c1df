"""The family against torch's cuDNN and flash kernels, and FlexAttention for what those cannot do.

Torch has no paged kernel, so a peer is given the keys and values already gathered.
"""

import itertools
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from tileops import attention, bench
from tileops.bench import host_time

aten = torch.ops.aten


def heads_first(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def flash_options(params):
    left = params["window_size_left"]
    return {
        "scale": params["sm_scale"],
        **({"window_size_left": left, "window_size_right": 0} if left >= 0 else {}),
    }


def cudnn_forward(q, k, v, mask, params, lse=False):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    mask = None if mask is None else mask.expand(q.shape[0], q.shape[2], q.shape[1], -1)
    return aten._scaled_dot_product_cudnn_attention(
        *heads_first(q, k, v), mask, lse, 0.0, params["is_causal"], scale=params["sm_scale"]
    )


def flash_forward(q, k, v, params, offsets=(None, None), longest=None):
    lengths = longest or (q.shape[1], k.shape[1])
    return aten._flash_attention_forward(
        q, k, v, *offsets, *lengths, 0.0, params["is_causal"], False, **flash_options(params)
    )


def flex_peer(case):
    params, (queries, cap) = case.arguments, (case.binding.indices["S"], case.arguments["softcap"])
    left = params["window_size_left"] % (queries + 1)
    blocks = flex_attention.create_block_mask(
        lambda b, h, i, j: (j <= i) & (i - j <= left), None, None, queries, queries
    )
    capped = (lambda score, *_: cap * torch.tanh(score / cap)) if cap else None

    def peer(q, k, v, mask, sinks):
        out, aux = flex_attention.flex_attention(
            *heads_first(q, k, v),
            capped,
            blocks,
            params["sm_scale"],
            True,
            return_aux=flex_attention.AuxRequest(lse=True),
        )
        lse = aux.lse if sinks is None else torch.logaddexp(aux.lse, sinks[:, None])
        return heads_first(
            out if sinks is None else (out * (aux.lse - lse).exp()[..., None]).to(q.dtype), lse
        )

    return case.compiled(peer)


def is_wide(case):
    """Of torch's fused kernels only the memory-efficient one takes such heads, and it has no groups."""
    return case.op_type in WIDE_PEERS and case.binding.indices["D"] > 256


def efficient_forward(q, k, v, params, lse=False):
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], 2) for tensor in (k, v))
    inputs = heads_first(q, k, v)
    return inputs, aten._scaled_dot_product_efficient_attention(*inputs, None, lse, 0.0, params["is_causal"])


def wide_backward_peers(case):
    _, q, k, v, _, lse = case.inputs()[:6]
    inputs, (_, _, *unused) = efficient_forward(q, k, v, case.arguments, lse=True)
    options = lse.mT.contiguous(), *unused, 0.0, [True] * 3 + [False], case.arguments["is_causal"]

    def efficient(grad, q, k, v, out, *_):
        grads = aten._scaled_dot_product_efficient_attention_backward(
            grad.transpose(1, 2), *inputs, None, out.transpose(1, 2), *options
        )
        grad_q, *of_each_head = heads_first(*grads[:3])
        return grad_q, *[one.unflatten(2, (k.shape[2], -1)).sum(3) for one in of_each_head], None

    return {"efficient": efficient}


def wide_decode_peers(case):
    """Plain matmuls, on sequences of one length."""
    _, *caches, table, lengths = case.inputs()[:5]
    k, v = (torch.stack(gathered(cache, table, lengths)).transpose(1, 2).contiguous() for cache in caches)

    def peer(q, *_):
        scores = q.unflatten(1, (k.shape[1], -1)) @ k.mT
        return ((scores.float() * q.shape[-1] ** -0.5).softmax(-1).to(q.dtype) @ v).flatten(1, 2)

    return {"torch": peer}


def dense_peers(case):
    params, given, with_lse = case.arguments, case.binding.inputs, "lse" in case.binding.outputs
    if params["softcap"] or given["sinks"]:
        return {"flex": flex_peer(case)}

    def cudnn(q, k, v, mask, sinks):
        out, lse = cudnn_forward(q, k, v, mask, params, with_lse)[:2]
        return heads_first(out, lse.flatten(2)) if with_lse else out.transpose(1, 2)

    def flash(q, k, v, mask, sinks):
        out, lse = flash_forward(q, k, v, params)[:2]
        return (out, lse.mT) if with_lse else out

    takes_flash = not given["mask"] and given["k"].shape == given["v"].shape
    return {"cudnn": cudnn, **({"flash": flash} if takes_flash else {})}


def backward_peers(case):
    """They get the log-sum-exp as their own forward pass would have laid it out."""
    params, packed = case.arguments, case.op_type is attention.GQAVarlenBwdOp
    _, q, k, v, _, lse, *offsets = case.inputs()[:8]
    lse, offsets = lse.mT.contiguous(), offsets if packed else (None, None)
    longest = [int(o.diff().max()) for o in offsets] if packed else (q.shape[1], k.shape[1])
    unused = flash_forward(q, k, v, params, offsets, longest)[2:4]

    def flash(grad, q, k, v, out, *_):
        options = (*offsets, *longest, 0.0, params["is_causal"], *unused)
        return *aten._flash_attention_backward(
            grad, q, k, v, out, lse, *options, **flash_options(params)
        ), None

    if packed or params["window_size_left"] >= 0:
        return {"flash": flash}
    _, like, *rest = cudnn_forward(q, k, v, None, params, lse=True)

    def cudnn(grad, q, k, v, out, *_):
        options = (*rest[4:6], None, *rest[:4], 0.0, params["is_causal"])
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *heads_first(grad, q, k, v, out), lse.view(like.shape), *options
        )
        return *heads_first(*grads), None

    return {"cudnn": cudnn, "flash": flash}


def packed_peer(case, offsets, keys=None):
    """The kernel of ``torch.nn.attention.varlen.varlen_attn``.

    cuDNN's is no peer: torch builds its graph anew for each packed call, which takes 67 to 76 ms.
    """
    longest = [int(one.diff().max()) for one in offsets]

    def peer(q, k, v, *_):
        out, lse = flash_forward(q, *(keys or (k, v)), case.arguments, offsets, longest)[:2]
        return (out, lse.mT) if "lse" in case.binding.outputs else out

    return {"varlen": peer}


def gathered(cache, table, lengths):
    return [
        cache[pages].flatten(0, 1)[:length] for pages, length in zip(table, lengths.tolist(), strict=True)
    ]


def paged_peers(case):
    q, *caches, table, lengths, offsets, scales = case.inputs()[:7]
    if case.op_type is attention.GQAPagedFP8FwdOp:
        caches = [(cache.float() * scale).to(q.dtype) for cache, scale in zip(caches, scales, strict=True)]
    k, v = (torch.cat(gathered(cache, table, lengths)) for cache in caches)
    peers = packed_peer(
        case, (offsets, torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))), (k, v)
    )
    batch, params = len(lengths), {**case.arguments, "is_causal": False}
    if len(lengths.unique()) == 1 and (len(q) == batch or not case.arguments["is_causal"]):

        def cudnn(q, *_):
            with_lse = "lse" in case.binding.outputs
            out, lse = cudnn_forward(
                *(t.unflatten(0, (batch, -1)) for t in (q, k, v)), None, params, with_lse
            )[:2]
            out = out.transpose(1, 2).flatten(0, 1)
            return (out, lse.flatten(2).mT.flatten(0, 1)) if with_lse else out

        peers["cudnn"] = cudnn
    return peers


def latent_peers(case):
    """No fused kernel of torch takes such heads. Sequences of one length share their products."""
    _, cache, table, lengths, _ = case.inputs()
    batches = [torch.stack(list(same)) for _, same in itertools.groupby(gathered(cache, table, lengths), len)]

    def peer(q, *_):
        parts = zip((q * q.shape[-1] ** -0.5).split(list(map(len, batches))), batches, strict=True)
        return torch.cat([(part @ keys.mT).softmax(-1) @ keys[..., :512] for part, keys in parts])

    return {"torch": peer}


def returning_lse(peers):
    """For an op that writes its output to an input. The peers allocate theirs, and are spared a copy."""
    return {name: lambda *inputs, peer=peer: peer(*inputs)[1] for name, peer in peers.items()}


def latent_lse_peers(case):
    """Plain matmuls on keys of one length, already gathered and dequantized."""
    q, cache, table, lengths, *_, scale = case.inputs()
    cache = cache if scale is None else (cache.float() * scale).to(q.dtype)
    keys = torch.stack(gathered(cache, table, lengths))

    def peer(q, *_):
        scores = (q @ keys.mT).float() * q.shape[-1] ** -0.5
        return scores.softmax(-1).to(q.dtype) @ keys[..., :512], scores.logsumexp(-1)

    return returning_lse({"torch": peer})


def write(k, v, k_cache, v_cache, slots):
    k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots] = k, v


def write_latents(latent, k_rope, kv_cache, slots):
    kv_cache.flatten(0, 1)[slots] = torch.cat([latent, k_rope], 1)


def write_fp8_latents(latent, k_rope, kv_cache, slots, scale):
    parts = ((part.float() / scale).clamp(-448, 448).to(kv_cache.dtype) for part in (latent, k_rope))
    write_latents(*parts, kv_cache, slots)


def gather_peers(case):
    """The peer is given each token's slot."""
    cache, table, offsets, _ = case.inputs()
    every_slot = torch.arange(cache.shape[:2].numel(), device=cache.device).view(cache.shape[:2])
    slots = torch.cat(gathered(every_slot, table, offsets.diff()))

    def peer(cache, table, offsets, out):
        torch.index_select(cache.flatten(0, 1), 0, slots, out=out[: len(slots)])
        out[len(slots) :] = 0

    return {"torch": peer}


def write_codes(k, v, k_cache, v_cache, slots, scales):
    codes = ((new.float() / scales[at]).clamp(-448, 448).to(k_cache.dtype) for at, new in enumerate((k, v)))
    write(*codes, k_cache, v_cache, slots)


PEERS = {
    "GQADenseBwd": backward_peers,
    "GQAVarlenBwd": backward_peers,
    "GQADense": dense_peers,
    "GQAVarlen": lambda case: packed_peer(case, case.inputs()[3:5]),
    "GQAPagedOut": lambda case: returning_lse(paged_peers(case)),
    "GQAPaged": paged_peers,
    "SDPA": lambda case: {
        "torch": partial(torch.nn.functional.scaled_dot_product_attention, **case.arguments)
    },
    "MLAPagedOut": latent_lse_peers,
    "MLAKVCacheWriteFP8": lambda case: {"torch": write_fp8_latents},
    "MLA": latent_peers,
    "PagedKVCacheWriteFP8": lambda case: {"torch": write_codes},
    "PagedKV": lambda case: {"torch": write, "torch.compile": case.compiled(write)},
    "Merge": lambda case: {"torch": case.reference, "torch.compile": case.compiled()},
}


WIDE_PEERS = {
    attention.GQADenseFwdOp: lambda case: {
        "efficient": lambda q, k, v, *_: efficient_forward(q, k, v, case.arguments)[1][0].transpose(1, 2)
    },
    attention.GQADenseBwdOp: wide_backward_peers,
    attention.GQAPagedFwdOp: wide_decode_peers,
}


def peers_of(case):
    return next(make for start, make in PEERS.items() if case.op_type.__name__.startswith(start))(case)


def sized(op_type, group, size, batch, queries, keys, causal=False, suffix="", **params):
    """4096 elements of queries a token, and four query heads to a KV head."""
    shape = {"B": batch, "S": queries, "N": keys, "G": 1024 // size, "R": 4, "D": size, "E": size}
    name = f"{size}-{'causal-' * causal}{batch}x{keys}{suffix}"
    return bench.Case(
        op_type, {**shape, **params, "T": torch.bfloat16, "is_causal": causal}, id=name, group=group
    )


CASES = [
    *bench.cases(attention.GQADenseFwdOp),
    *bench.cases(attention.GQADenseLseFwdOp),
    *bench.cases(attention.GQADenseBwdOp),
    *bench.cases(attention.SDPAFwdOp),
    *bench.cases(attention.GQAVarlenFwdOp),
    *bench.cases(attention.GQAVarlenLseFwdOp),
    *bench.cases(attention.GQAVarlenBwdOp),
    *bench.cases(attention.GQAPagedFwdOp),
    *bench.cases(attention.GQAPagedLseFwdOp),
    *bench.cases(attention.GQAPagedFP8FwdOp),
    *bench.cases(attention.GQAPagedOutFwdOp),
    *bench.cases(attention.MLAPagedFwdOp),
    *bench.cases(attention.MLAPagedOutFwdOp),
    *bench.cases(attention.MLAKVCacheWriteFP8FwdOp),
    *bench.cases(attention.PagedKVCacheWriteFwdOp),
    *bench.cases(attention.PagedKVCacheWriteFP8FwdOp),
    *bench.cases(attention.MergeAttentionStatesFwdOp),
    *(
        sized(op_type, f"head size {size}", size, 16384 // length, length, length, causal)
        for op_type in (attention.GQADenseFwdOp, attention.GQADenseBwdOp)
        for size in (128, 64, 256)
        for causal in (False, True)
        for length in ((512, 1024, 2048, 4096, 8192, 16384) if size == 128 else (512, 4096, 16384))
    ),
    *(
        bench.Case(
            attention.GQAVarlenFwdOp,
            {
                "B": batch,
                "S": 24576,
                "N": 24576,
                "G": 8,
                "R": 4,
                "D": 128,
                "E": 128,
                "T": torch.bfloat16,
                "is_causal": causal,
            },
            id=f"{'causal-' * causal}{batch}-up-to-{2 * 24576 // (batch + 1)}",
            group="unequal lengths",
        )
        for causal in (False, True)
        for batch in (95, 11, 2)
    ),
    *(
        sized(attention.GQADenseFwdOp, "decode", size, batch, 1, keys)
        for size, batch, keys in (
            *((128, batch, keys) for batch in (1, 8, 64) for keys in (512, 4096, 16384)),
            *((size, 32, 4096) for size in (64, 256)),
        )
    ),
]


def one_sequence(op_type, queries):
    """Eight query heads and one KV head, on 32768 keys."""
    sizes = {"Z": 16, "W": 2048, "P": 2048, "K": 0} if op_type is attention.GQAPagedFwdOp else {"N": 32768}
    values = {"B": 1, "S": queries, "G": 1, "R": 8, "D": 128, "E": 128, "T": torch.bfloat16, **sizes}
    return bench.Case(op_type, values, id=f"{queries}-of-32768", group="few queries")


def short_sequences(batch, heads, tokens, size, causal):
    values = {
        "B": batch,
        "S": tokens,
        "N": tokens,
        "G": heads,
        "R": 1,
        "D": size,
        "E": size,
        "T": torch.bfloat16,
    }
    name = f"{size}-{'causal-' * causal}{batch}x{tokens}"
    return bench.Case(
        attention.GQADenseFwdOp, {**values, "is_causal": causal}, id=name, group="short sequences"
    )


CASES += [
    *(
        one_sequence(op_type, queries)
        for op_type in (attention.GQADenseFwdOp, attention.GQAVarlenFwdOp, attention.GQAPagedFwdOp)
        for queries in (8, 9, 256)
    ),
    *(short_sequences(64, 32, tokens, 128, causal=True) for tokens in (16, 17, 64, 65)),
    short_sequences(256, 12, 50, 64, causal=False),
    *(
        sized(
            attention.GQADenseBwdOp,
            "five GEMMs",
            size,
            16384 // length,
            length,
            length,
            causal,
            "-any-order",
            deterministic=False,
        )
        for size in (128, 64)
        for causal in (False, True)
        for length in (512, 4096, 16384)
    ),
]


@pytest.mark.parametrize("case", [case for case in CASES if not is_wide(case)], ids=str)
def test_attention(case):
    bench.Runner(case.op_type(**case.arguments), case).compare(peers_of(case))


@pytest.mark.parametrize("case", [case for case in CASES if is_wide(case)], ids=str)
def test_wide_heads(case):
    bench.Runner(case.op_type(**case.arguments), case).compare(WIDE_PEERS[case.op_type](case))


def invariant_cases():
    rows = [(2, 4096, 4096, True), (32, 1, 4096, False), (1, 1, 4096, False)]
    return [
        sized(attention.GQADenseFwdOp, "batch invariance", 128, *row, suffix="-invariant") for row in rows
    ]


@pytest.mark.parametrize("case", invariant_cases(), ids=str)
def test_batch_invariance(case, batch_invariant):
    bench.Runner(case.op_type(**case.arguments), case).compare(peers_of(case))


@pytest.mark.parametrize("case", bench.cases(attention.MLAKVCacheWriteFwdOp), ids=str)
def test_mla_cache_write(case):
    peers = {"torch": write_latents, "torch.compile": case.compiled(write_latents)}
    bench.Runner(case.op_type(), case).compare(peers)


@pytest.mark.parametrize("case", bench.cases(attention.PagedKVCacheGatherFwdOp), ids=str)
def test_cache_gather(case):
    bench.Runner(case.op_type(), case).compare(gather_peers(case))


@pytest.mark.parametrize("counts", [1000, 8192])
def test_host_time(counts):
    """Decode on a growing dense cache. cuDNN builds a graph for each new length, so flash is the peer."""
    q = torch.randn(4, 32, 1, 128, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 4, 8, 8192, 128, dtype=torch.bfloat16, device="cuda")
    calls = [(q, k[:, :, :keys], v[:, :, :keys]) for keys in sorted(host_time.token_counts(counts))]
    ours = partial(attention.scaled_dot_product_attention, enable_gqa=True)
    peers = {"torch-flash": partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        host_time.compare("SDPAFwdOp", f"{counts} cache lengths", ours, peers, calls)
