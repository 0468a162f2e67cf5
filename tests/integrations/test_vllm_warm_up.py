"""The worker's rehearsal must meet every kernel that traffic needs. Here the calls are planned for an H100."""

import random

import pytest
from vllm_engines import TRACED, engine, tiny
from vllm_rehearsal import Rehearsal, Traffic, assert_rehearsed

import infernel

pytestmark = pytest.mark.vllm

HEADS = {"head_dim": 128, "num_attention_heads": 8}


@pytest.mark.parametrize(
    ("model_type", "changes", "options"), [("qwen3_moe", HEADS, {}), ("deepseek_v3", {}, {}), ("llama", HEADS, TRACED)]
)
def test_traffic_needs_no_kernel_that_the_rehearsal_missed(model_type, changes, options, tmp_path):
    tiny(model_type, **changes | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    draw = random.Random(0)
    with engine(tmp_path, dtype="bfloat16", max_num_seqs=12, max_num_batched_tokens=100, **options) as llm:
        from vllm import SamplingParams

        with infernel.use_backend(rehearsal := Rehearsal()):
            llm.collective_rpc("rehearse")
        filters = {"temperature": [0, 0, 0.7, 1.0], "top_k": [0, 0, 5], "top_p": [1.0, 1.0, 0.9]}
        filters |= {"presence_penalty": [0, 0, 0, 1], "min_tokens": [0, 0, 0, 1], "logprobs": [None, None, 0, 3, 20]}
        with infernel.use_backend(traffic := Traffic()):
            for requests in 1, 1, 2, 3, 5, 24:
                prompts = [draw.choices(range(300), k=draw.choice([2, 7, 30, 140])) for _ in range(requests)]
                settings = [{name: draw.choice(values) for name, values in filters.items()} for _ in prompts]
                llm.generate(
                    [{"prompt_token_ids": prompt} for prompt in prompts],
                    [SamplingParams(max_tokens=draw.randint(1, 6), **item) for item in settings],
                )
    assert len(traffic.keys) > 10
    assert_rehearsed(traffic, rehearsal)
