"""Quantized checkpoints in vLLM, against Transformers on the weights that they decode to."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm_engines import engine, ops_called, served, tiny, worst_gap

from infernel import packing

pytestmark = pytest.mark.vllm

E4M3, GROUP, INT8_STEP = torch.float8_e4m3fn, 64, 0.04
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
# Rounded activations cost the second. A wrong scale or zero point costs 1 or more.
SIXTEEN_BITS, EIGHT_BITS = 0.02, 0.35


def scaled(weight, dtype, block):
    """Codes, a scale for each `block` (None is a whole side), and what they decode to."""
    rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    tiles = weight.view(-1, rows, weight.shape[1] // columns, columns)
    scales = tiles.abs().amax((1, 3), keepdim=True) / (448 if dtype == E4M3 else 127)
    codes = (tiles / scales).to(dtype) if dtype == E4M3 else (tiles / scales).round().to(dtype)
    return codes.view(weight.shape), scales[:, 0, :, 0], (codes.float() * scales).view(weight.shape)


def eight_bits(dtype, block, scale_name="weight_scale", **more):
    def convert(weight):
        codes, scales, decoded = scaled(weight, dtype, block)
        extra = {name: torch.tensor([value]) for name, value in more.items()}
        return {"weight": codes, scale_name: scales.flatten() if block == (None, None) else scales, **extra}, decoded

    return convert


def four_bits(weight, symmetric):
    """Codes `[K, N]`, and scales and zero points `[groups, N]`."""
    groups = weight.T.unflatten(0, (-1, GROUP))
    scales = (groups.abs().amax(1, keepdim=True) / 6).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else 7 + torch.arange(scales.numel()).view_as(scales) % 3
    codes = (groups / scales + zeros).round()
    decoded = ((codes - zeros) * scales).flatten(0, 1).T
    return codes.flatten(0, 1).byte(), scales[:, 0].half(), zeros[:, 0].byte(), decoded


def gptq(weight):
    codes, scales, zeros, decoded = four_bits(weight, symmetric=True)
    return {"qweight": packing.pack_gptq(codes), "scales": scales, "qzeros": packing.pack_gptq(zeros.T - 1).T}, decoded


def awq(weight):
    codes, scales, zeros, decoded = four_bits(weight, symmetric=False)
    return {"qweight": packing.pack_awq(codes), "scales": scales, "qzeros": packing.pack_awq(zeros)}, decoded


def w4a16(weight):
    from compressed_tensors.compressors import pack_to_int32

    codes, scales, _, decoded = four_bits(weight, symmetric=True)
    packed = pack_to_int32(codes.T.to(torch.int8) - 8, 4)
    return {"weight_packed": packed, "weight_scale": scales.T, "weight_shape": torch.tensor(weight.shape)}, decoded


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}, "input_activations": inputs}
    ignored = ["lm_head", *ROUTERS]
    return {"quant_method": "compressed-tensors", "format": form, "ignore": ignored, "config_groups": {"all": group}}


def w8a8(kind, strategy="channel", inputs="token"):
    activations = {"num_bits": 8, "type": kind, "strategy": inputs, "dynamic": inputs == "token", "symmetric": True}
    return compressed(f"{kind}-quantized", {"num_bits": 8, "type": kind, "strategy": strategy}, activations)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": ROUTERS}
FORMATS = {
    "fp8 tensor": (FP8 | {"activation_scheme": "static"}, eight_bits(E4M3, (None, None), input_scale=0.05)),
    "fp8 channel": (w8a8("float"), eight_bits(E4M3, (1, None))),
    "fp8 blocks": (FP8 | {"weight_block_size": [128, 128]}, eight_bits(E4M3, (128, 128), "weight_scale_inv")),
    "int8 channel": (w8a8("int"), eight_bits(torch.int8, (1, None))),
    "int8 static": (w8a8("int", "tensor", "tensor"), eight_bits(torch.int8, (None, None), input_scale=INT8_STEP)),
    "GPTQ": ({"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}, gptq),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}, awq),
    "W4A16": (
        compressed("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}),
        w4a16,
    ),
}


def save_quantized(model_type, name, folder):
    """Returns the model that the checkpoint means."""
    config, convert = FORMATS[name]
    tiny(model_type, head_dim=64).save_pretrained(folder / "plain")
    plain, stored = load_file(folder / "plain/model.safetensors"), {}
    for key, weight in plain.items():
        if key.endswith("_proj.weight"):
            parts, plain[key] = convert(weight)
            stored |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        else:
            stored[key] = weight
    for path, tensors in (folder / "plain", plain), (folder, stored):
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path / "model.safetensors")
    settings = json.loads((folder / "plain/config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))
    return type(tiny(model_type)).from_pretrained(folder / "plain").requires_grad_(False)


@pytest.mark.parametrize("name", FORMATS)
def test_linear_layers(name, tmp_path):
    model, is_weight_only = save_quantized("llama", name, tmp_path), "8" not in name
    if name == "int8 static":  # One scale for all inputs is coarse, so the oracle rounds and clips as well.
        for projection in [module for path, module in model.named_modules() if path.endswith("_proj")]:
            projection.register_forward_pre_hook(lambda _, x: (x[0] / INT8_STEP).round().clamp(-128, 127) * INT8_STEP)
    with engine(tmp_path, dtype="float16") as llm, ops_called() as called:
        assert "linear" in served(llm)
        assert worst_gap(llm, model) < (SIXTEEN_BITS if is_weight_only else EIGHT_BITS)
    assert called & {"scaled_matmul", "block_scaled_matmul", "gptq_matmul"}


@pytest.mark.parametrize("name", ["fp8 channel", "fp8 blocks"])
def test_experts(name, tmp_path):
    """Every token takes all of them, since rounding could otherwise change a choice."""
    model = save_quantized("qwen3_moe", name, tmp_path)
    for layer in model.model.layers:
        layer.mlp.gate.top_k = 6
    with engine(tmp_path, dtype="float16", hf_overrides={"num_experts_per_tok": 6}) as llm, ops_called() as called:
        assert "moe" in served(llm)
        assert worst_gap(llm, model) < EIGHT_BITS
    assert "fused_moe" in called
