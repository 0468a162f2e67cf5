"""Processing logits and top log-probabilities, against Transformers' processors and plain PyTorch."""

import pytest
import torch
import transformers
from drop_in import assert_refused

from infernel import process_logits, sample, top_logprobs
from infernel.testing.inputs import Inputs
from infernel.testing.ops.logits import every_option, scored_tokens

WIDTH = 2080


def test_lists_bias_and_repetition_match_transformers_processors(device):
    inputs = Inputs("cpu", torch.float32)
    logits, order = inputs.normal(1, WIDTH, std=3), inputs.permutation(WIDTH)
    # The sets overlap, so that the order of the steps shows.
    allowed, banned, biased, prompt, output = order[:1500], order[::9], order[::7], order[::5], order[::3]
    bias = inputs.normal(len(biased), std=3)
    processors = transformers.LogitsProcessorList(
        [
            transformers.PrefixConstrainedLogitsProcessor(lambda *_: allowed.tolist(), 1),
            transformers.SequenceBiasLogitsProcessor({(int(t),): float(b) for t, b in zip(biased, bias, strict=True)}),
            transformers.RepetitionPenaltyLogitsProcessor(1.7),
            transformers.SuppressTokensLogitsProcessor(banned.tolist()),
        ]
    )
    expected = processors(torch.cat([prompt, output])[None], logits)

    in_prompt = torch.bincount(prompt, minlength=WIDTH).view(-1, 32)
    state = {
        "logits": logits[0],
        "prompt_mask": (in_prompt << torch.arange(32)).sum(1).int(),
        "output_counts": torch.bincount(output, minlength=WIDTH).int(),
        "bias": bias,
    }
    for kind, tokens in ("allowed", allowed), ("banned", banned), ("bias", biased):
        state |= {f"{kind}_tokens": tokens, f"{kind}_lens": torch.tensor(len(tokens))}
    found = process_logits(**{name: x[None].to(device) for name, x in state.items()}, repetition_penalty=1.7)
    torch.testing.assert_close(found.cpu(), expected)


def test_worked_penalties(device):
    """The first token is only in the prompt, which frequency and presence ignore."""
    logits = torch.tensor([[4.0, 4, -4, 4]], device=device)
    counts, mask = (torch.tensor([row], dtype=torch.int32, device=device) for row in ([0, 1, 3, 0], [1]))
    penalties = {"repetition_penalty": 2.0, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    assert process_logits(logits, **penalties, output_counts=counts, prompt_mask=mask).tolist() == [[2, 1.25, -9.75, 4]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_top_logprobs_of_a_real_vocabulary_match_pytorch(dtype, device):
    arguments = scored_tokens(Inputs(device, dtype), (1, 151936), 20)
    ids, logprobs, ranks = top_logprobs(**arguments)
    exact, token = arguments["logits"][0].double().log_softmax(0), int(arguments["tokens"])
    assert ids.tolist() == [[token, *sorted(range(151936), key=(-exact).tolist().__getitem__)[:20]]]
    torch.testing.assert_close(logprobs, exact[ids].float())
    assert ranks.tolist() == [int((exact >= exact[token]).sum())]


def test_a_draw_by_request_is_the_draw_with_that_requests_settings(device):
    inputs = Inputs(device, torch.float32)
    logits, requests = inputs.normal(4, 300), inputs.tensor([5, 0, 5, 2])
    pools = {"temperature": inputs.normal(6).exp(), "top_k": inputs.permutation(6) * 9, "seed": inputs.permutation(6)}
    expected = sample(logits, **{name: pool[requests] for name, pool in pools.items()})
    assert torch.equal(sample(logits, requests=requests, **pools), expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"requests": torch.arange(3)}, "requests"),
        ({"requests": None}, "allowed_tokens"),
        ({"banned_lens": None}, "banned_tokens"),
        ({"banned_tokens": None}, "banned_lens"),
        ({"bias": None}, "bias_tokens"),
        ({"bias": torch.ones(5, 8)}, "bias"),
        ({"presence_penalty": torch.ones(2)}, "presence_penalty"),
        ({"repetition_penalty": 0.0}, "repetition_penalty"),
        ({"frequency_penalty": torch.nan}, "frequency_penalty"),
        ({"output_counts": None}, "repetition_penalty"),
        ({"output_counts": torch.zeros(5, 64, dtype=torch.int32)}, "output_counts"),
        ({"prompt_mask": torch.zeros(5, 2, dtype=torch.int32)}, "prompt_mask"),
    ],
)
def test_state_that_does_not_fit_is_refused(change, named):
    def make():
        inputs = Inputs("cpu", torch.float32)
        return {"logits": inputs.normal(2, 70), "requests": inputs.tensor([4, 1]), **every_option(inputs, 5, 70, 9)}

    assert_refused(process_logits, make, change, ValueError, named)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda logits, rows: top_logprobs(logits, rows, -1), "count"),
        (lambda logits, rows: top_logprobs(logits, rows, 51), "count"),
        (lambda logits, rows: top_logprobs(logits.repeat(1, 3), rows, 129), "count"),
        (lambda logits, rows: top_logprobs(logits, rows[:1], 5), "tokens"),
        (lambda logits, rows: sample(logits, requests=rows[:1]), "requests"),
        (lambda logits, rows: sample(logits, requests=rows, top_p=torch.ones(5), seed=rows[:1]), "seed"),
    ],
)
def test_a_bad_argument_is_named(call, named):
    with pytest.raises(ValueError, match=f"^{named} must"):
        call(torch.ones(2, 50), torch.arange(2))
