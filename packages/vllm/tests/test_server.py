"""``vllm serve`` on a GPU, with its defaults of torch.compile and CUDA graphs, over HTTP on loopback."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny_checkpoints import quantize

pytestmark = pytest.mark.gpu

HOST = "127.0.0.1"
START_SECONDS = 1200
LENGTHS = (1, 2, 15, 16, 17, 63, 129, 200, 300, 450, 450, 7)
# With a cache of a stated size, servers can share the GPU.
SMALL = {
    "max-model-len": 512,
    "max-num-seqs": 32,
    "gpu-memory-utilization": 0.02,
    "kv-cache-memory-bytes": 2**28,
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}
FLASH_ATTENTION_3 = '{"flash_attn_version": 3}'  # For stock vLLM, which would need the CuTe DSL.
BY_SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
FEATURES = {
    "default": ("qwen3", ()),
    "eager": ("qwen3", ("--enforce-eager",)),
    # With `FULL`, stock vLLM crashes, and leaves nothing to compare with.
    "full graphs": ("qwen3", ("--compilation-config", '{"cudagraph_mode": "FULL_DECODE_ONLY"}')),
    "chunked prefill": ("llama", ("--max-num-batched-tokens", "64")),
    "speculative": ("qwen3", ("--speculative-config", json.dumps(NGRAM))),
    "fp8 cache": ("qwen3", ("--kv-cache-dtype", "fp8", "--attention-config", FLASH_ATTENTION_3)),
    "fp8 weights": ("qwen3", ("--quantization", "fp8")),
    "window and softcap": ("gemma2", ()),
    "sinks": ("gpt_oss", ()),
    "experts": ("qwen3_moe", ()),
    "latent attention": ("deepseek_v3", ()),
    "gated deltanet": ("qwen3_5_text", ("--max-num-batched-tokens", "256")),
    "mamba-2": ("nemotron_h", ("--max-num-batched-tokens", "256")),
    "short convolution": ("lfm2", ()),
    "unfused": ("phi3", ()),
    "tensor parallel": ("qwen3", ("--tensor-parallel-size", "2")),
    "pipeline parallel": ("qwen3", ("--pipeline-parallel-size", "2")),
}


class Server:
    def __init__(self, process, port):
        self.process = process
        self._port = port

    def connect(self):
        return closing(HTTPConnection(HOST, self._port, timeout=300))

    def get(self, path, body=None):
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            assert response.status == 200
            return response.read().decode()

    def is_up(self):
        with suppress(ConnectionError):
            return self.get("/health") is not None
        return False

    def counter(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)$", self.get("/metrics"), re.MULTILINE)))

    def stream(self, prompt, tokens=16, cancel_after=None, model="model"):
        """Return what `vllm.LLM.generate` would; or None, having hung up after so many events."""
        options = {"temperature": 0, "logprobs": 4, "ignore_eos": True, "return_tokens_as_token_ids": True}
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "stream": True, **options}
        ids, logprobs = [], []
        with self.connect() as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                for at, line in enumerate(line for line in response if line.startswith(b"data: {")):
                    if at == cancel_after:
                        return None
                    assert b'"choices"' in line, line
                    event = json.loads(line.removeprefix(b"data: "))["choices"][0]["logprobs"]
                    ids += map(token_id, event["tokens"])
                    for likeliest in event["top_logprobs"]:
                        logprobs.append(
                            {token_id(k): SimpleNamespace(logprob=v) for k, v in likeliest.items()}
                        )
        assert len(ids) == tokens
        return SimpleNamespace(
            prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=logprobs)]
        )

    def streams(self, prompts, **options):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.stream(prompt, **options), prompts))


def token_id(text):
    return int(text.removeprefix("token_id:"))


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Empty at first, so that a kernel that start-up has missed is compiled, and shows."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture
def serve(environ, caches, tmp_path):
    """Starts a server for a ``with`` block, and checks that it compiles no kernel and logs no error there."""

    @contextmanager
    def start(folder, *flags, is_on=True, **variables):
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--host", HOST]
        command += ["--port", str(port), "--served-model-name", "model", "--dtype", "bfloat16"]
        command += [*(f"--{name}={value}" for name, value in SMALL.items()), *flags]
        variables |= {
            "TILEOPS_VLLM": str(int(is_on)),
            "TILEOPS_CACHE_DIR": str(caches / "tileops"),
            "VLLM_CACHE_ROOT": str(caches / "vllm"),  # The same with the plugin and without.
        }
        log = tmp_path / f"{port}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command, env=environ | variables, stdout=file, stderr=subprocess.STDOUT
            )
        try:
            server, deadline = Server(process, port), time.monotonic() + START_SECONDS
            while not server.is_up():
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(1)
            started, kernels = log.read_text(), set(caches.glob("tileops/**/*"))
            assert ("tileops runs" in started) == is_on
            yield server
            assert set(caches.glob("tileops/**/*")) == kernels
            assert "ERROR" not in log.read_text().removeprefix(started)
        except Exception:
            print(log.read_text())
            raise
        finally:
            process.terminate()
            process.wait()

    return start


@pytest.fixture
def servable(tiny):
    """A tiny model with a tokenizer. Each token takes every expert, so that rounding cannot pick another."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    def make(kind, **changes):
        changes |= {"head_dim": 32} if kind == "phi3" else {}
        changes |= (
            {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128} if kind == "deepseek_v3" else {}
        )
        changes |= {"num_experts_per_tok": 4} if kind in ("gpt_oss", "qwen3_moe") else {}
        model = tiny(kind, **changes)
        words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(256)}, "w0"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model.folder)
        return model

    return make


@pytest.fixture
def compare(serve, prompts, differences):
    """Checks that the plugin is as near to a float32 model as stock vLLM is, also on cached prefixes."""

    def check(folder, truth, *flags, **options):
        errors = []
        for is_on in True, False:
            with serve(folder, *flags, is_on=is_on) as server:
                outputs = server.streams(prompts(*LENGTHS), **options) + server.streams(
                    prompts(*LENGTHS), **options
                )
                outputs.append(server.stream(*prompts(5), **options))
                assert server.counter("prefix_cache_hits_total") > 0
                assert (
                    "--speculative-config" not in flags or server.counter("spec_decode_num_drafts_total") > 0
                )
            errors.append(differences(outputs, truth).square().mean().sqrt())
        ours, stock = errors
        print(f"The log-probabilities are off by {ours:.2e}, and stock vLLM's by {stock:.2e}.")
        assert ours < 1.25 * stock

    return check


@pytest.mark.parametrize(
    "feature",
    [pytest.param(name, marks=[pytest.mark.multi_gpu] * name.endswith("parallel")) for name in FEATURES],
)
def test_feature(feature, servable, compare):
    kind, flags = FEATURES[feature]
    if feature.endswith("parallel") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = servable(kind)
    compare(model.folder, model, *flags)


@pytest.fixture
def second_node(environ, caches):
    """Starts rank 1 on this GPU for a ``with`` block, and gives the flags with which rank 0 finds it."""

    @contextmanager
    def start(folder, flag, is_on):
        with socket.create_server((HOST, 0)) as probe:
            flags = [f"--master-addr={HOST}", f"--master-port={probe.getsockname()[1]}", "--nnodes=2"]
        flags += [f"{flag}=2", "--disable-custom-all-reduce"]
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--headless"]
        command += ["--node-rank=1", "--dtype=bfloat16", *(f"--{k}={v}" for k, v in SMALL.items()), *flags]
        own = {
            "NCCL_HOSTID": "second",  # NCCL refuses two ranks of one host on one GPU.
            "TILEOPS_VLLM": str(int(is_on)),
            "TILEOPS_CACHE_DIR": str(caches / "tileops"),
            "VLLM_CACHE_ROOT": str(caches / "vllm"),
        }
        with subprocess.Popen(command, env=environ | BY_SOCKETS | own) as process:
            try:
                yield flags
            finally:
                process.terminate()

    return start


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_two_ranks_on_one_gpu(flag, servable, serve, second_node, prompts, differences):
    model, errors = servable("qwen3"), {}
    for is_on in True, False:
        with (
            second_node(model.folder, flag, is_on) as flags,
            serve(model.folder, *flags, is_on=is_on, **BY_SOCKETS) as server,
        ):
            outputs = [*server.streams(prompts(*LENGTHS)), server.stream(*prompts(5))]
        errors[is_on] = differences(outputs, model).square().mean().sqrt()
    assert errors[True] < 1.25 * errors[False]


@pytest.mark.parametrize(("form", "kind"), [("gptq", "qwen3"), ("block", "qwen3_moe")])
def test_quantized_checkpoint(form, kind, servable, compare):
    model = servable(kind, head_dim=128)
    compare(model.folder, quantize(model, form))


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_layers_that_one_token_takes_to_the_fused_gemvs(kind, servable, compare):
    model = servable(kind, hidden_size=2048, intermediate_size=2048, num_attention_heads=32)
    compare(model.folder, model, "--max-num-batched-tokens", "256")


def test_lora(servable, compare, tmp_path):
    import peft

    model = servable("qwen3")
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, adapter)
    adapted.save_pretrained(tmp_path)
    compare(model.folder, adapted, "--enable-lora", "--lora-modules", f"adapter={tmp_path}", model="adapter")


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_batch_invariance(kind, serve, servable, prompts):
    """In 200 random batches, chunked wherever the step is full, each prompt has one set of bits."""
    given, draw, seen = prompts(*LENGTHS), random.Random(0), {}
    flags = "--max-num-batched-tokens", "256", "--no-enable-prefix-caching"
    with serve(servable(kind).folder, *flags, VLLM_BATCH_INVARIANT="1") as server:
        for _ in range(200):
            for output in server.streams(draw.choices(given, k=draw.randint(1, 24)), tokens=4):
                assert seen.setdefault(tuple(output.prompt_token_ids), output) == output


def test_real_weights(compare, smollm):
    compare(smollm.folder, smollm)


def test_many_requests(serve, servable, environ):
    """A fifth are cancelled, and the cache is too small for those that run together."""
    import psutil

    def request(seed):
        draw = random.Random(seed)
        prompt = draw.choices(range(256), k=draw.randint(1, 300))
        return server.stream(prompt, draw.randint(16, 200), cancel_after=1 if seed % 5 == 0 else None)

    def memory():
        family = psutil.Process(server.process.pid)
        resident = sum(one.memory_info().rss for one in (family, *family.children(recursive=True)))
        ((reserved,),) = json.loads(server.get("/collective_rpc", '{"method": "reserved_mib"}'))["results"]
        return reserved, resident / 2**20

    flags = "--num-gpu-blocks-override", "128", "--worker-extension-cls", "worker_memory.WorkerMemory"
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), environ.get("PYTHONPATH")]))
    with (
        serve(servable("qwen3").folder, *flags, VLLM_SERVER_DEV_MODE="1", PYTHONPATH=paths) as server,
        ThreadPoolExecutor(48) as pool,
    ):
        outputs = list(pool.map(request, range(500)))
        device, host = memory()
        outputs += pool.map(request, range(500, 2000))
        later_device, later_host = memory()
        assert server.counter("num_preemptions_total") > 0
        assert server.is_up()
    print(f"MiB gained: {later_device - device:.0f} on the GPU, {later_host - host:.0f} on the host.")
    assert 1600 <= sum(output is not None for output in outputs) < 2000
    assert later_device - device < 64
    assert later_host - host < 128
