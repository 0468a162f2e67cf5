"""The plugin's sampler against stock's steps, in a whole engine on the CPU."""

import pytest
import torch
from vllm_engines import EXACT, PROMPTS, engine, generate, ops_called, tiny

import infernel

pytestmark = pytest.mark.vllm

PENALTIES = {"repetition_penalty": 1.6, "frequency_penalty": -0.7, "presence_penalty": 0.4}
LISTS = {"allowed_token_ids": [*range(5, 300, 2)], "logit_bias": {PROMPTS[0][1] | 1: 3.0, 8: 50.0, 9: -2.0}}


@pytest.fixture(scope="module")
def served_model(tmp_path_factory):
    (model := tiny("llama")).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    with engine(folder, max_logprobs=200) as llm:
        yield llm, model


@pytest.mark.parametrize(
    "requests",
    [
        [PENALTIES, {}, LISTS | PENALTIES],
        [LISTS, {"min_tokens": 2, "stop_token_ids": [7]} | PENALTIES, {"_bad_words_token_ids": [[11]]}],
        [{"min_p": 0.2, "top_p": 0.5}, {"_bad_words_token_ids": [[11]]}, {"top_p": 0.5}],
    ],
    ids=["ours alone", "min_tokens", "min-p, then top-p"],
)
def test_the_logits_that_are_drawn_from_are_stocks(requests, served_model, monkeypatch):
    from vllm import SamplingParams

    from infernel.integrations.vllm.sampler import InfernelSampler

    ours, steps = InfernelSampler.sample, []

    def comparing(self, logits, *batch, **options):
        tokens, scores = ours(self, logits, *batch, **options)
        steps.append((scores / 0.5, self.apply_sampling_params(logits, *batch, skip_top_k_top_p=True).clone()))
        return tokens, scores

    monkeypatch.setattr(InfernelSampler, "sample", comparing)
    settings = [SamplingParams(temperature=0.5, max_tokens=5, seed=1, **request) for request in requests]
    served_model[0].generate([{"prompt_token_ids": prompt[:9]} for prompt in PROMPTS], settings)
    assert len(steps) >= 5
    torch.testing.assert_close(*zip(*steps, strict=True))


def test_a_pure_decodes_shortcut_gives_what_stocks_steps_would(served_model, monkeypatch):
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    from infernel.integrations.vllm.sampler import InfernelSampler

    ours, steps, is_shortcut = InfernelSampler.__call__, [], []

    def comparing(self, logits, batch):
        outputs = ours(self, logits, batch), Sampler.__call__(self, logits, batch)
        steps.append([(item.sampled_token_ids, item.num_sampled, item.num_rejected) for item in outputs])
        is_shortcut.append(outputs[0].num_sampled.data_ptr() == self.ones.data_ptr())
        return outputs[0]

    monkeypatch.setattr(InfernelSampler, "__call__", comparing)
    generate(served_model[0], tokens=6, temperature=1.5, seed=5, logprobs=None, **PENALTIES)
    assert set(is_shortcut) == {False, True}
    torch.testing.assert_close(*zip(*steps, strict=True))


def test_min_p_alone_is_applied_in_the_draw(served_model):
    llm, model = served_model
    probs = (model(torch.tensor(PROMPTS[:1])).logits[0, -1] / 2).softmax(0)
    kept = set((probs >= 0.7 * probs.max()).nonzero().flatten().tolist())
    drawn = {item.token_ids[0] for item in generate(llm, PROMPTS[:1] * 16, 1, temperature=2.0, min_p=0.7)}
    assert drawn <= kept
    assert len(drawn) > 1


@pytest.mark.parametrize("count", [0, 7, 200])
def test_log_probabilities_and_ranks_are_those_before_the_penalties(count, served_model):
    llm, model = served_model
    with infernel.set_mode(check=True), ops_called() as called:
        (output,) = generate(llm, PROMPTS[:1], temperature=1.5, seed=3, logprobs=count, **PENALTIES)
    assert called >= {"process_logits", "sample"}
    assert ("top_logprobs" in called) == (count <= 128)
    exact = model(torch.tensor([PROMPTS[0] + [*output.token_ids]])).logits[0, len(PROMPTS[0]) - 1 : -1].log_softmax(1)
    for row, token, found in zip(exact, output.token_ids, output.logprobs, strict=True):
        assert found.keys() == {token, *row.topk(count).indices.tolist()}
        assert found[token].rank == (row >= row[token]).sum()
        assert [item.logprob for item in found.values()] == pytest.approx(row[[*found]].tolist(), abs=EXACT)
