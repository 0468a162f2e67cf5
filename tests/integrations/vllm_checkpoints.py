"""Quantized checkpoints of each format that the vLLM plugin serves."""

import json
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from infernel import packing

E4M3, INT8_STEP = torch.float8_e4m3fn, 0.04
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]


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


def four_bits(weight, group, symmetric):
    """Codes `[K, N]`, and scales and zero points `[groups, N]`."""
    groups = weight.T.unflatten(0, (-1, group))
    scales = (groups.abs().amax(1, keepdim=True) / 6).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else 7 + torch.arange(scales.numel()).view_as(scales) % 3
    codes = (groups / scales + zeros).round()
    decoded = ((codes - zeros) * scales).flatten(0, 1).T
    return codes.flatten(0, 1).byte(), scales[:, 0].half(), zeros[:, 0].byte(), decoded


def gptq(weight, group):
    codes, scales, zeros, decoded = four_bits(weight, group, symmetric=True)
    return {"qweight": packing.pack_gptq(codes), "scales": scales, "qzeros": packing.pack_gptq(zeros.T - 1).T}, decoded


def awq(weight, group):
    codes, scales, zeros, decoded = four_bits(weight, group, symmetric=False)
    return {"qweight": packing.pack_awq(codes), "scales": scales, "qzeros": packing.pack_awq(zeros)}, decoded


def w4a16(weight, group):
    from compressed_tensors.compressors import pack_to_int32

    codes, scales, _, decoded = four_bits(weight, group, symmetric=True)
    packed = pack_to_int32(codes.T.to(torch.int8) - 8, 4)
    return {"weight_packed": packed, "weight_scale": scales.T, "weight_shape": torch.tensor(weight.shape)}, decoded


def mxfp4(weight):
    """gpt-oss's `[experts, K, N]` as its checkpoints have it, and what Transformers decodes that to."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = weight.mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = torch.bucketize((blocks.abs() / exponents.exp2()).contiguous(), midpoints) + 8 * (blocks < 0)
    packed, scales = (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents[..., 0] + 127).byte()
    return {"_blocks": packed, "_scales": scales}, convert_moe_packed_tensors(packed, scales, dtype=weight.dtype)


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}, "input_activations": inputs}
    ignored = ["lm_head", *ROUTERS]
    return {"quant_method": "compressed-tensors", "format": form, "ignore": ignored, "config_groups": {"all": group}}


def w8a8(kind, strategy="channel", inputs="token"):
    activations = {"num_bits": 8, "type": kind, "strategy": inputs, "dynamic": inputs == "token", "symmetric": True}
    return compressed(f"{kind}-quantized", {"num_bits": 8, "type": kind, "strategy": strategy}, activations)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": ROUTERS}


def formats(group):
    """By name, a `quantization_config` and what turns a weight into its tensors. `group` is that of 4-bit scales."""
    words = {"bits": 4, "group_size": group}
    return {
        "fp8 tensor": (FP8 | {"activation_scheme": "static"}, eight_bits(E4M3, (None, None), input_scale=0.05)),
        "fp8 channel": (w8a8("float"), eight_bits(E4M3, (1, None))),
        "fp8 blocks": (FP8 | {"weight_block_size": [128, 128]}, eight_bits(E4M3, (128, 128), "weight_scale_inv")),
        "int8 channel": (w8a8("int"), eight_bits(torch.int8, (1, None))),
        "int8 static": (w8a8("int", "tensor", "tensor"), eight_bits(torch.int8, (None, None), input_scale=INT8_STEP)),
        "GPTQ": ({"quant_method": "gptq", **words, "sym": True, "desc_act": False}, partial(gptq, group=group)),
        "AWQ": ({"quant_method": "awq", **words, "zero_point": True}, partial(awq, group=group)),
        "W4A16": (
            compressed("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}),
            partial(w4a16, group=group),
        ),
    }


def save_quantized(model, name, folder, group=64):
    """Returns the model that the checkpoint means, which is also saved in the subfolder `plain`.

    `name` is one of `formats`, or "MXFP4" for gpt-oss's experts.
    """
    config, convert = ({"quant_method": "mxfp4"}, mxfp4) if name == "MXFP4" else formats(group)[name]
    model.save_pretrained(folder / "plain")
    plain, stored = load_file(folder / "plain/model.safetensors"), {}
    for key, weight in plain.items():
        if key.endswith("_proj" if name == "MXFP4" else "_proj.weight"):
            parts, plain[key] = convert(weight)
            stored |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        else:
            stored[key] = weight
    for path, tensors in (folder / "plain", plain), (folder, stored):
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path / "model.safetensors")
    settings = json.loads((folder / "plain/config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))
    return type(model).from_pretrained(folder / "plain").requires_grad_(False)
