"""vLLM, for `bench_model.py`. It runs in an environment of its own, as it pins another TileLang.

It takes the folder of a config, and prints its version once it is up. Then for each line of JSON with prompts
and their numbers of new tokens, it prints the seconds that they took.
"""

import json
import os
import sys
import time


class RandomWeights:
    def draw_weights(self):
        """vLLM's dummy weights are nearly 0, which takes less power. These are as transformers draws them."""
        for weight in self.get_model().parameters():
            if weight.dim() == 1:
                weight.data.fill_(1)
            else:
                weight.data.normal_(std=0.02)


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output.
    import vllm

    engine = vllm.LLM(
        sys.argv[1],
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=8192,
        max_num_seqs=128,
        # Room for the whole batch, and for the other engine beside it.
        kv_cache_memory_bytes=16 * 2**30,
        gpu_memory_utilization=0.2,
        worker_extension_cls="vllm_peer.RandomWeights",
    )
    engine.collective_rpc("draw_weights")
    print(vllm.__version__, file=answers)
    for line in sys.stdin:
        prompts, counts = json.loads(line)
        settings = [
            vllm.SamplingParams(temperature=0.6, max_tokens=count, ignore_eos=True, detokenize=False)
            for count in counts
        ]
        start = time.perf_counter()
        results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert [len(result.outputs[0].token_ids) for result in results] == counts
        print(seconds, file=answers)


if __name__ == "__main__":
    main()
