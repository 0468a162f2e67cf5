import pytest
import torch
import torch.nn.functional as F

from infernel.models import ModelError
from infernel.models.checkpoint import decoder_from
from infernel.models.decode_loop import DecodeLoop, prefill
from infernel.models.quantize import QUANTIZERS
from infernel.testing.inputs import Inputs

# Twice the relative error that rounding normal values to each format causes in a GEMM.
ERRORS = {"fp8": 0.075, "int8": 0.02, "int4": 0.19}


def error_of(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def tiny_model(width=64):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": width, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=50, num_hidden_layers=1, **sizes)).eval()


@pytest.mark.parametrize("mode", QUANTIZERS)
def test_a_projection_loses_only_what_its_format_must(mode, device):
    inputs = Inputs(device, torch.bfloat16)
    x, weight, bias = inputs.normal(5, 192), inputs.normal(72, 192), inputs.normal(72, std=10)
    weight[3] = 0
    project = QUANTIZERS[mode](weight, bias)
    assert ERRORS[mode] / 5 < error_of(project(x).float() - bias, F.linear(x.float(), weight.float())) < ERRORS[mode]
    assert project(x[:0]).shape == (0, 72)


@pytest.mark.parametrize("mode", QUANTIZERS)
@torch.inference_mode()
def test_a_quantized_decoder_stays_near_the_model(mode):
    model, prompt = tiny_model(), [3, 1, 4, 1, 5, 9, 2, 6]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    decoder = decoder_from(model, device, quantize=mode)
    cache = decoder.allocate_cache([12])
    loop = DecodeLoop(decoder, cache, [8], prefill(decoder, cache, [prompt]))
    for _ in range(2):
        prompt.append(loop.tokens.item())
        loop.step()
    assert 1e-4 < error_of(loop.logits[0].cpu(), model(torch.tensor([prompt])).logits[0, -1]) < ERRORS[mode]


def test_an_unknown_mode_and_an_unfit_layer_are_refused():
    with pytest.raises(ValueError, match="quantize must be one of fp8, int8, int4"):
        decoder_from(tiny_model(), torch.device("cpu"), quantize="int2")
    with pytest.raises(ModelError, match="cannot quantize this model to int4"):
        decoder_from(tiny_model(width=60), torch.device("cpu"), quantize="int4")
