import pytest
import torch
from tiny_models import CONFIGS, tiny_model

from infernel.models import ModelError
from infernel.models.checkpoint import decoder_from
from infernel.models.decode_loop import DecodeLoop, prefill


@pytest.mark.parametrize("model_type", CONFIGS)
def test_logits_match_transformers(model_type, device):
    """A ragged batch, prefilled in chunks. On a GPU all steps but the first are graph replays."""
    model = tiny_model(model_type)
    decoder = decoder_from(model, device)
    sequences = [[(7 * index + length) % 97 for index in range(length)] for length in (30, 2)]
    steps = 2 if device.type == "cpu" else 20
    cache = decoder.allocate_cache([len(sequence) + steps for sequence in sequences])
    for layer in cache.layers:
        for part in layer:
            part.fill_(torch.nan)
    loop = DecodeLoop(decoder, cache, list(map(len, sequences)), prefill(decoder, cache, sequences, chunk=19))
    for step in range(steps + 1):
        expected = torch.stack([model(torch.tensor([sequence])).logits[0, -1] for sequence in sequences])
        torch.testing.assert_close(loop.logits.cpu(), expected, atol=5e-5, rtol=1e-5)
        sequences = [[*sequence, token] for sequence, token in zip(sequences, loop.tokens.tolist(), strict=True)]
        if step < steps:
            loop.step()


@pytest.mark.gpu
def test_later_steps_only_replay_a_graph():
    decoder = decoder_from(tiny_model("llama").bfloat16(), torch.device("cuda"))
    cache = decoder.allocate_cache([8])
    loop = DecodeLoop(decoder, cache, [3], prefill(decoder, cache, [[1, 2, 3]]))
    loop.step()
    before, loop.decoder = loop.logits.clone(), None
    loop.step()
    assert loop.logits.isfinite().all()
    assert not torch.equal(loop.logits, before)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "relu"}, "relu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        decoder_from(tiny_model("llama", **change), torch.device("cpu"))
