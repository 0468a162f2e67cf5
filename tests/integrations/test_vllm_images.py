"""Qwen3-VL in a whole vLLM engine, on the CPU."""

import pytest
from vllm_engines import EXACT, PROMPTS, engine, ops_called, rows_of_table, served
from vllm_images import WITH_IMAGES, tiny_qwen3_vl, transformers_inputs, with_images
from vllm_rehearsal import Rehearsal, Traffic, assert_rehearsed

import infernel
from infernel.runtime.backend import DryRun

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("without_torchvision")]

# The second is cut into chunks within an image.
REQUESTS = [with_images(PROMPTS[0], (2, 3)), with_images(PROMPTS[1][:20], (7, 4), (3, 9)), with_images(PROMPTS[0])]


def test_log_probabilities_after_images_are_transformers(tmp_path):
    from vllm import SamplingParams

    (model := tiny_qwen3_vl(tmp_path)).save_pretrained(tmp_path)
    with engine(tmp_path, **WITH_IMAGES) as llm, ops_called() as called:
        assert served(llm) >= {"attention", "vision", "norm", "rope", "activation"}
        ropes = {layer: server for family, layer, _, server in rows_of_table(llm) if family == "rope"}
        assert ropes["M-RoPE"] == "infernel" != ropes["rope in a tower"]
        outputs = llm.generate(REQUESTS, SamplingParams(temperature=0, logprobs=5, max_tokens=4, ignore_eos=True))
    assert called >= {"varlen_attention", "rope_and_write_cache", "paged_attention"}
    for request, (output,) in zip(REQUESTS, (item.outputs for item in outputs), strict=True):
        expected = model(**transformers_inputs(request, output.token_ids)).logits[0, -5:-1].log_softmax(-1)
        for row, found in zip(expected, output.logprobs, strict=True):
            assert [item.logprob for item in found.values()] == pytest.approx(row[[*found]].tolist(), abs=EXACT)


def test_images_need_no_kernel_that_the_rehearsal_missed(tmp_path):
    from vllm import SamplingParams

    tiny_qwen3_vl(tmp_path).save_pretrained(tmp_path)
    with engine(tmp_path, dtype="bfloat16", **WITH_IMAGES) as llm:
        with infernel.use_backend(DryRun()):  # Only a GPU's worker always measures its memory first.
            llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
        with infernel.use_backend(rehearsal := Rehearsal()):
            llm.collective_rpc("rehearse")
        with infernel.use_backend(traffic := Traffic()):
            for requests in REQUESTS, with_images(PROMPTS[0], (2, 2)), with_images(PROMPTS[0], (9, 10)):
                llm.generate(requests, SamplingParams(max_tokens=2))
    assert "key_ranges_kernel" in {key[0] for key in traffic.keys}
    assert_rehearsed(traffic, rehearsal)
