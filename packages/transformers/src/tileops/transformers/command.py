"""``tileops generate``."""

import argparse
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from tileops.transformers.checkpoint import load_config
from tileops.transformers.fp8 import quantize_fp8
from tileops.transformers.generation import generate
from tileops.transformers.quantized import loading
from transformers import AutoTokenizer, TextStreamer


def main(argv: Sequence[str]) -> int:
    """Answer a prompt with a model that `generate` runs, quantized or not, on the GPU if there is one."""
    parser = argparse.ArgumentParser(prog="tileops generate", description=main.__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="(default: 256)")
    parser.add_argument("--temperature", type=float, metavar="T", help="(default: 0, or 1 with a filter)")
    parser.add_argument("--top-k", type=int, default=0, metavar="K")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P")
    parser.add_argument("--min-p", type=float, default=0.0, metavar="P")
    parser.add_argument("--fp8", action="store_true", help="quantize the linear layers first")
    parser.add_argument("--seed", type=int, help="to sample the same tokens again")
    args = parser.parse_args(argv)
    config = load_config(args.model)  # Refused before the weights are fetched.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    encoded: Any
    if tokenizer.chat_template and not args.raw:
        message = {"role": "user", "content": args.prompt}
        encoded = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(args.prompt)
    if not encoded["input_ids"]:
        raise ValueError(f"the prompt has no tokens; it is empty, or {args.model} lacks a tokenizer's files")
    # Most CPUs have no 16-bit arithmetic.
    device, dtype = "cpu", torch.bfloat16 if args.fp8 else torch.float32
    if torch.cuda.is_available():
        device, dtype = "cuda", loading.half_dtype_of(config)
    if loading.is_quantized(config):
        model = loading.load_quantized(args.model, dtype=dtype, device_map=device)
    else:
        model = loading.auto_class_of(config).from_pretrained(args.model, dtype=dtype).to(device)
    if args.fp8:
        quantize_fp8(model)
    with warnings.catch_warnings():  # The flags take the place of the model's generation config.
        warnings.filterwarnings("ignore", "generate does not apply .* of the model's generation config")
        generate(
            model,
            [encoded["input_ids"]],
            **{
                name: getattr(args, name)
                for name in ("max_new_tokens", "temperature", "top_k", "top_p", "min_p")
            },
            generator=None if args.seed is None else torch.Generator().manual_seed(args.seed),
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
    return 0
