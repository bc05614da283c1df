"""Nemotron-H: each layer is Mamba-2, attention without RoPE, or a squared ReLU MLP, dense or of experts."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.transformers.decoder import MLP, Block, Decoder, Hidden, Layer, Linear, MoE, Norm, layouts
from tileops.transformers.models import read
from tileops.transformers.models.deepseek_v3 import router
from transformers import NemotronHForCausalLM
from transformers.activations import ReLUSquaredActivation

MODELS = (NemotronHForCausalLM,)


class LatentMoE(NamedTuple):
    """The routed experts work on a narrower projection of their input."""

    moe: MoE
    down: Linear
    up: Linear

    def __call__(self, hidden: Hidden, layer_input: Tensor | None) -> Hidden:
        moe: Any = self.moe
        x, residual = moe.norm.of_sum(hidden)
        latent = moe.experts(self.down(x), *moe.router(x))
        return self.up.add_to(latent, moe.shared(Hidden(residual)).summed())


def decoder_of(model: Any) -> Decoder:
    text = read.text_model(model)
    layers: list[Layer] = []
    for module in text.layers:
        mixer, norm = module.mixer, read.norm(module.norm)
        if module.block_type == "full_attention":
            layers.append(Layer(norm, read.attention(mixer), read.linear(mixer.o_proj), ()))
        elif module.block_type == "linear_attention":
            mamba = read.recurrent(mixer, layouts.mamba2, read.gated_norm(mixer.norm, gate_first=True))
            layers.append(Layer(norm, mamba, read.linear(mixer.out_proj), ()))
        elif layers:
            layers[-1] = layers[-1]._replace(blocks=(*layers[-1].blocks, _block(mixer, norm)))
        else:
            raise read.UnsupportedError(module, "attention or Mamba-2")
    return read.decoder_over(model, tuple(layers), read.norm(text.norm_f))


def _block(module: Any, norm: Norm) -> Block:
    if "experts" not in module._modules:
        return _mlp(module, norm)
    moe = MoE(norm, router(module.gate), read.experts(module.experts), _mlp(module.shared_experts, norm))
    if module.config.moe_latent_size is None:
        return moe
    return LatentMoE(moe, read.linear(module.fc1_latent_proj), read.linear(module.fc2_latent_proj))


def _mlp(module: Any, norm: Norm) -> MLP:
    if type(module.act_fn) is not ReLUSquaredActivation:
        raise read.UnsupportedError(module, "a squared ReLU")
    return MLP(norm, read.joined(module.up_proj), read.linear(module.down_proj), "relu2")
