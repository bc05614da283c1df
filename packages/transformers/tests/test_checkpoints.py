"""Tiny checkpoints in each format, against transformers in float32 on their dequantized weights.

The packers here follow the formats' own libraries, and share no code with the package.
"""

import copy
import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tileops.core import stated_facts
from tileops.core.program import programs_for
from tileops.transformers import command, generate, load_quantized, patch, precompile
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.quantized.loading import from_config

IDS = torch.randint(512, (2, 24), generator=torch.Generator().manual_seed(0))
LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 7, "intermediate_size": 128}
MODELS = {"qwen2": {}, "qwen3_moe": {}, "mixtral": LOCAL, "gpt_oss": LOCAL | {"sliding_window": 20}}
SKIPPED = "model.layers.1.self_attn.o_proj"


def words(values, order=range(8)):
    """Pack each eight values of the last axis, the first of ``order`` in the lowest bits."""
    eights = values.numpy().astype(np.uint32).reshape(*values.shape[:-1], -1, 8)
    packed = sum(eights[..., at] << 4 * i for i, at in enumerate(order))
    return torch.from_numpy(packed.view(np.int32)).contiguous()


def fp8(weight, *, block, scale_name):
    height, width = block or (1, weight.shape[1])
    amax = weight.abs().view(-1, height, weight.shape[1] // width, width).amax((1, 3))
    scale = (amax / 448 * (1 + 7 * torch.rand_like(amax))).bfloat16()  # No two are alike.
    expanded = scale.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    values = (weight / expanded).to(torch.float8_e4m3fn)
    return {"weight": values, scale_name: scale}, values.float() * expanded


def int4(weight, groups):
    """Return values, scales and zero points by input and output, and the weight that they give."""
    count, outputs = int(groups.max()) + 1, len(weight)
    scales = ((1 + torch.rand(count, outputs)) / 64).bfloat16().half()
    zeros = torch.randint(6, 11, (count, outputs))
    zeros[:, 8::64], zeros[:, 17::64] = 0, 15  # In GPTQ v1, a 0 borrows from its neighbour.
    values = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 15)
    return values, scales, zeros, ((values - zeros[groups]) * scales[groups].float()).T.contiguous()


def gptq(weight, *, v1, desc_act, seed):
    groups = torch.arange(weight.shape[1]) // 64
    if desc_act:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed))]
    values, scales, zeros, exact = int4(weight, groups)
    qzeros = words(zeros) - (0x11111111 if v1 else 0)
    qweight = words(values.T).T.contiguous()
    return {"qweight": qweight, "scales": scales, "qzeros": qzeros, "g_idx": groups.int()}, exact


def awq(weight):
    values, scales, zeros, exact = int4(weight, torch.arange(weight.shape[1]) // 64)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {"qweight": words(values, order), "scales": scales, "qzeros": words(zeros, order)}, exact


def mxfp4(stack):
    count, inputs, outputs = stack.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


def compressed(strategy, **changes):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": strategy}
    inputs = weights | {"dynamic": True, "strategy": "token"}
    if strategy == "block":
        weights["block_structure"], inputs = [128, 128], inputs | {"strategy": "group", "group_size": 128}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    group |= {name: change and group[name] | change for name, change in changes.items()}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", SKIPPED, "re:.*gate$"],
    }


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [SKIPPED]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "dynamic": {f"-:{SKIPPED}": {}}}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
FORMATS = {
    "fp8": (FP8, partial(fp8, block=(128, 128), scale_name="weight_scale_inv")),
    "channel": (compressed("channel"), partial(fp8, block=None, scale_name="weight_scale")),
    "block": (compressed("block"), partial(fp8, block=(128, 128), scale_name="weight_scale")),
    "gptq": (GPTQ, partial(gptq, v1=True, desc_act=False)),
    "gptq-act": (GPTQ | {"desc_act": True}, partial(gptq, v1=True, desc_act=True)),
    "gptq_v2-act": (
        GPTQ | {"desc_act": True, "checkpoint_format": "gptq_v2"},
        partial(gptq, v1=False, desc_act=True),
    ),
    "awq": (AWQ | {"modules_to_not_convert": ["1.self_attn.o_proj"]}, awq),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
}
IN_FP8 = ("fp8", "channel", "block")
CASES = [
    *(("qwen2", form) for form in ("fp8", "channel", "gptq", "gptq_v2-act", "awq")),
    *(("qwen3_moe", form) for form in ("fp8", "channel", "gptq_v2-act", "awq")),
    ("mixtral", "block"),
    ("mixtral", "gptq-act"),
    ("gpt_oss", "mxfp4"),
]
each_case = pytest.mark.parametrize(("kind", "form"), CASES)


@pytest.fixture
def write(tiny, tmp_path):
    """Writes a checkpoint, and returns its folder and a float32 model with the same weights."""

    def make(kind, form, chosen=r".*\.(\w+_proj|w\d)", settings=None, **changes):
        folder = tmp_path / "quantized"
        tiny(kind, **MODELS[kind] | changes).save_pretrained(folder)
        stored, exact = {}, load_file(folder / "model.safetensors")
        torch.manual_seed(0)
        for key, weight in list(exact.items()):
            name, pack = key.removesuffix(".weight"), FORMATS[form][1]
            if not re.fullmatch(chosen, name) or name == SKIPPED or (form == "mxfp4") != (weight.dim() == 3):
                stored[key] = weight
                continue
            if form.startswith("gptq"):  # The layers of one expert that share an input have one order.
                pack = partial(pack, seed=sum(map(int, re.findall(r"\.(\d+)\.", name))))
            tensors, exact[key] = pack(weight.float())
            stored |= {
                f"{name}{'_' if form == 'mxfp4' else '.'}{field}": one for field, one in tensors.items()
            }
        save_file(exact, folder / "model.safetensors", {"format": "pt"})
        truth = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", disable_mmap=True
        )
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        configure(folder, settings or FORMATS[form][0])
        return folder, truth

    return make


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def edit(folder, change):
    tensors = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def error_of(found, expected):
    return float((found.detach().float().cpu() - expected.detach()).norm() / expected.detach().norm())


def quantized_in(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedModule)}


def logits_and_gradient(model):
    ids = IDS.to(model.device)
    embeddings = model.get_input_embeddings()(ids).detach().requires_grad_()
    out = model(inputs_embeds=embeddings, labels=ids)
    return out.logits, torch.autograd.grad(out.loss, embeddings)[0]


@each_case
def test_in_float32_each_layer_has_the_outputs_and_gradients_of_its_weights(write, kind, form):
    folder, truth = write(kind, form)
    model, report = load_quantized(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    assert len(quantized_in(model)) == {"qwen2": 13, "gpt_oss": 2}.get(kind, 9)
    for name, module in quantized_in(model).items():
        inputs = [torch.randn(24, getattr(module, "in_features", 256), requires_grad=True)]
        if name.endswith("experts"):
            weights, ids = torch.rand(24, 8).topk(3)
            inputs += [ids, weights.requires_grad_()]
        found, expected = module(*inputs), truth.get_submodule(name)(*inputs)
        # Each rounding of an input to FP8 costs 2.7% of its norm.
        assert error_of(found, expected) < (0.06 if form in IN_FP8 else 1e-5), name
        gradients = (torch.autograd.grad(y, inputs[::2], expected.detach()) for y in (found, expected))
        assert max(map(error_of, *gradients)) < 1e-5, name
    if form not in IN_FP8:
        expected = truth.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=4)
        assert model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=4).equal(expected)
        assert generate(model, IDS, max_new_tokens=4) == expected[:, 24:].tolist()


@each_case
def test_logits_gradients_and_greedy_tokens_are_near_those_of_float32(write, kind, form, device):
    folder, truth = write(kind, form)
    model = load_quantized(folder, device_map=device)
    assert {(one.device.type, one.dtype) for one in model.parameters()} == {(device, torch.bfloat16)}
    expected = logits_and_gradient(truth)
    # FP8 rounds the inputs too. Otherwise the error is that of bfloat16.
    rounded = map(error_of, logits_and_gradient(copy.deepcopy(truth).bfloat16()), expected)
    limits = (0.15, 0.25) if form in IN_FP8 else [2 * error for error in rounded]
    for _ in "as loaded", "patched":
        for found, wanted, limit in zip(logits_and_gradient(model), expected, limits, strict=True):
            assert error_of(found, wanted) < limit
        with torch.no_grad():
            assert error_of(model(IDS.to(device)).logits, expected[0]) < limits[0]
        assert not quantized_in(model).keys() & patch(model).left.keys()
    ids = IDS.to(device)
    own = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)[:, 24:].cpu()
    for new in own, torch.tensor(generate(model, IDS, max_new_tokens=4)):
        logits = truth(torch.cat([IDS, new], 1)).logits[:, 23:-1]
        shortfall = logits.amax(-1) - logits.gather(-1, new[..., None])[..., 0]
        assert shortfall.mean() < 0.1  # That of a token taken at random is about 3.


@each_case
def test_the_config_alone_gives_the_same_tensors(write, kind, form):
    def described(model):
        return {name: (one.shape, one.dtype) for name, one in model.state_dict().items()}

    folder, _ = write(kind, form)
    config, expected = AutoConfig.from_pretrained(folder), described(load_quantized(folder))
    assert described(from_config(config, torch.bfloat16)) == expected
    model = from_config(config, torch.bfloat16, "cpu")
    assert described(model) == expected
    with torch.no_grad():
        assert model(IDS[:1, :8]).logits.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "form"), [("qwen3_moe", "fp8"), ("mixtral", "block"), ("qwen2", "channel"), ("gpt_oss", "mxfp4")]
)
def test_a_model_saves_the_checkpoint_that_it_came_from(write, kind, form, tmp_path):
    folder, _ = write(kind, form)
    model = load_quantized(folder)
    generate(model, IDS[:1, :4], max_new_tokens=1)  # This moves weights side by side.
    model.save_pretrained(tmp_path / "again")
    first, second = (load_file(one / "model.safetensors") for one in (folder, tmp_path / "again"))
    assert first.keys() == second.keys()
    assert all(first[key].float().equal(second[key].float()) for key in first)
    assert AutoConfig.from_pretrained(tmp_path / "again").quantization_config == FORMATS[form][0]
    with pytest.raises(ValueError, match="only the whole model"):
        model.model.save_pretrained(tmp_path / "inner")


def test_an_int4_model_is_not_saved(write, tmp_path):
    with pytest.raises(ValueError, match="int4 model cannot be saved"):
        load_quantized(write("qwen2", "awq")[0]).save_pretrained(tmp_path / "again")
    assert not list((tmp_path / "again").iterdir())


@pytest.mark.parametrize("form", ["fp8", "awq"])
@torch.no_grad()
def test_a_cast_or_a_copy_keeps_the_quantized_weights(write, form):
    folder, _ = write("qwen3_moe", form)
    cast = copy.deepcopy(load_quantized(folder, dtype=torch.float32)).to(torch.float16)
    loaded = load_quantized(folder, dtype="float16")
    for name, module in quantized_in(loaded).items():
        for one, other in zip(module.buffers(), cast.get_submodule(name).buffers(), strict=True):
            assert one.dtype == other.dtype
            assert one.double().equal(other.double())


def test_a_compiled_model_has_the_same_logits_and_gradients(write):
    model = load_quantized(write("qwen3_moe", "gptq-act", num_hidden_layers=1)[0])
    with torch.no_grad():
        whole = torch.compile(model, fullgraph=True, backend="eager")
        assert whole(IDS, use_cache=False).logits.equal(model(IDS, use_cache=False).logits)
    found = logits_and_gradient(torch.compile(model, backend="eager"))
    assert max(map(error_of, found, logits_and_gradient(model))) < 2**-6  # Sums are in another order.


@pytest.mark.parametrize("form", ["channel", "gptq"])
def test_lora_adapters_get_their_gradients(write, form):
    peft = pytest.importorskip("peft")
    folder, truth = write("qwen2", form)
    gradients = []
    for model in load_quantized(folder), truth:
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
        adapted(IDS, labels=IDS).loss.backward()
        gradients.append(torch.cat([one.grad.flatten() for one in adapted.parameters() if one.requires_grad]))
    assert error_of(*gradients) < (0.25 if form in IN_FP8 else 0.05)


@torch.no_grad()
def test_a_quantized_router_and_head_and_autogptqs_zero_biases_are_read(write):
    folder, truth = write("qwen3_moe", "gptq", chosen=r".*(_proj|gate|lm_head)")
    biases = {
        key: torch.zeros(one.shape[1])
        for key, one in load_file(folder / "model.safetensors").items()
        if key.endswith("scales")
    }
    edit(
        folder,
        lambda tensors: tensors.update({key.replace("scales", "bias"): one for key, one in biases.items()}),
    )
    model = load_quantized(folder, dtype=torch.float32)
    assert isinstance(model.lm_head, QuantizedModule)
    assert model.lm_head.bias is None
    assert error_of(model(IDS).logits, truth(IDS).logits) < 1e-5


@torch.no_grad()
def test_fp8_experts_that_are_stored_stacked_are_read(write):
    def stack(tensors):
        def stacked(role, field):
            return torch.stack([tensors.pop(f"{prefix}.{e}.{role}_proj.weight{field}") for e in range(8)])

        for field in "", "_scale_inv":
            tensors[f"{prefix}.gate_up_proj{field}"] = torch.cat(
                [stacked("gate", field), stacked("up", field)], 1
            )
            tensors[f"{prefix}.down_proj{field}"] = stacked("down", field)

    folder, prefix = write("qwen3_moe", "fp8", num_hidden_layers=1)[0], "model.layers.0.mlp.experts"
    expected = load_quantized(folder)(IDS).logits
    edit(folder, stack)
    assert load_quantized(folder)(IDS).logits.equal(expected)


@torch.no_grad()
def test_one_scale_for_a_whole_weight_is_read(write, monkeypatch, tmp_path):
    def whole(weight):
        tensors, exact = fp8(weight, block=weight.shape, scale_name="weight_scale")
        return tensors | {"weight_scale": tensors["weight_scale"].view(1)}, exact

    monkeypatch.setitem(FORMATS, "tensor", (compressed("tensor"), whole))
    folder, truth = write("qwen2", "tensor")
    model = load_quantized(folder)
    for name, module in quantized_in(model).items():
        assert module.weights().matrix(torch.float32).equal(truth.get_submodule(name).weight)
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("strategy", ["tensor", "channel"])
@torch.no_grad()
def test_static_activation_scales_are_dropped(write, monkeypatch, tmp_path, strategy):
    def static(weight):
        tensors, exact = fp8(
            weight, block=weight.shape if strategy == "tensor" else None, scale_name="weight_scale"
        )
        return tensors | {"input_scale": torch.ones(1)}, exact

    settings = compressed(strategy, input_activations={"dynamic": False, "strategy": "tensor"})
    monkeypatch.setitem(FORMATS, "static", (settings, static))
    folder, truth = write("qwen3_moe", "static")
    model, report = load_quantized(folder, output_loading_info=True)
    assert not any(report.values())
    assert error_of(model(IDS).logits, truth(IDS).logits) < 0.15
    with pytest.raises(ValueError, match="activation scales have been dropped"):
        model.save_pretrained(tmp_path / "again")


def multimodal(kind, text, **vision):
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=sizes | vision)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.parametrize("is_fp8", [False, True])
@torch.no_grad()
def test_ministral_3_loads_and_the_commands_take_it(tiny, tmp_path, capsys, recwarn, monkeypatch, is_fp8):
    def quantize(tensors):
        for key in [key for key in tensors if re.search(r"language_model.*_proj\.weight", key)]:
            weight = tensors[key].float()
            stored, _ = fp8(weight, block=weight.shape, scale_name="scale")
            tensors[key], tensors[f"{key}_scale_inv"] = stored["weight"], stored["scale"].view(())
            tensors[key.replace("weight", "activation_scale")] = torch.tensor(0.5)

    text = tiny("ministral3", "meta").config.to_dict()
    truth = multimodal("mistral3", text, num_hidden_layers=1, num_attention_heads=2)
    truth.generation_config.update(do_sample=True, temperature=0.6)
    truth.save_pretrained(tmp_path)
    vocabulary = models.WordLevel({f"w{i}": i for i in range(512)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary)).save_pretrained(tmp_path)
    if is_fp8:
        edit(tmp_path, quantize)
        configure(tmp_path, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None})
        model, report = load_quantized(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert [module.storage for module in quantized_in(model).values()] == ["row"] * 14
        assert error_of(model(IDS).logits, truth(IDS).logits.float()) < 0.15
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main([str(tmp_path), "w7", "--max-new-tokens=3"]) == 0
    assert re.fullmatch(r"(w\d+\s*){3}", capsys.readouterr().out)
    assert not [one for one in recwarn if "generation_config" in str(one.message)]
    with programs_for(stated_facts(90)) as programs:
        precompile.dry_run(str(tmp_path), max_batch=1, dtype=None, fp8=False)
    assert programs


@pytest.mark.parametrize("inner", [128, 256], ids=["square gate_up", "square down"])
@torch.no_grad()
def test_stacks_that_transformers_would_transpose_are_read_either_way(tiny, tmp_path, inner):
    def quantize(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            stack = getattr(experts, key.rpartition(".")[2])
            each = [fp8(one.float(), block=(128, 128), scale_name="scale")[0] for one in stack]
            tensors[key] = torch.stack([one["weight"] for one in each])
            tensors[f"{key}_scale_inv"] = torch.stack([one["scale"] for one in each])

    def transpose(tensors):
        tensors.update({key: one.mT.contiguous() for key, one in tensors.items() if ".experts." in key})

    text = tiny("qwen3_moe", "meta", num_hidden_layers=1, moe_intermediate_size=inner).config.to_dict()
    del text["model_type"]
    truth = multimodal("qwen3_vl_moe", text, depth=1, num_heads=2, deepstack_visual_indexes=[])
    experts = truth.model.language_model.layers[0].mlp.experts
    truth.save_pretrained(tmp_path)
    configure(tmp_path, FP8 | {"fmt": "float8_e4m3fn"})  # As MiniMax-M2 spells it.
    weights, ids = torch.rand(24, 8).topk(3)
    inputs = torch.randn(24, 256).bfloat16(), ids, weights.bfloat16()
    for change in quantize, transpose:
        edit(tmp_path, change)
        model, report = load_quantized(tmp_path, output_loading_info=True)
        assert not any(report.values())
        (loaded,) = quantized_in(model).values()
        assert error_of(loaded(*inputs), experts(*inputs).float()) < 0.08  # Four roundings, of 2.7% each.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "not quantized"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt"),
        (GPTQ | {"bits": 8}, "gptq with bits=8"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "gptq with bits=3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"rotation": "hadamard"}, "hadamard"),
        (AWQ | {"version": "GEMV"}, "awq with version='gemv'"),
        (FP8 | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (FP8 | {"weight_block_size": [1, 32]}, "weight_block_size"),
        (compressed("channel", input_activations={"dynamic": "local"}), "dynamic='local'"),
        (compressed("channel", input_activations=None), "unquantized activations"),
        (compressed("channel", weights={"type": "int"}), "type='int'"),
        (compressed("group"), "strategy='group'"),
        (compressed("channel") | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (compressed("channel") | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_scheme_is_named_from_the_config_alone(settings, message, tmp_path):
    AutoConfig.for_model("qwen2").save_pretrained(tmp_path)
    configure(tmp_path, settings)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


UP = "model.layers.0.mlp.experts.3.up_proj"


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("fp8", lambda tensors: tensors.pop(f"{UP}.weight_scale_inv"), f"{UP} must be stored as"),
        ("fp8", lambda tensors: tensors.update({f"{UP}.input_scale": torch.ones(1)}), "input_scale"),
        ("awq", lambda tensors: tensors.update({f"{UP}.scales": torch.ones(2, 128)}), f"scales of {UP}"),
        ("awq", lambda tensors: [tensors.pop(key) for key in list(tensors) if UP in key], "3.up_proj is not"),
        ("gptq", lambda tensors: tensors[f"{UP}.g_idx"].zero_(), "equally many inputs"),
        ("gptq", lambda tensors: tensors[f"{UP}.g_idx"].bitwise_xor_(1), "the same g_idx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_that_differs_from_its_config_is_refused(write, form, change, message):
    folder, _ = write("qwen3_moe", form, num_hidden_layers=1)
    edit(folder, change)
    with pytest.raises(ValueError, match=message):
        load_quantized(folder)


def test_sizes_that_the_kernels_refuse_are_named():
    config = AutoConfig.for_model(
        "qwen2", num_hidden_layers=1, intermediate_size=192, quantization_config=FP8
    )
    for dtype in torch.bfloat16, torch.float32:
        with pytest.raises(ValueError, match=r"the sizes of model\.layers\.0\.mlp\.down_proj"):
            from_config(config, dtype)


def test_from_pretrained_is_as_it_was(write):
    model = AutoModelForCausalLM.from_pretrained(write("qwen2", "fp8")[0])
    assert not quantized_in(model)
