"""Records a release in a new folder beside this file. Run it on a CPU, with the release's checkout on the path:

    PYTHONPATH=CHECKOUT/src python tests/released/record.py

Use the oldest PyTorch that the package supports if you can, since newer ones promise to load its exported programs.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import shutil
import sys
from itertools import groupby
from pathlib import Path

import interface
import torch

import infernel

CHECKOUT = Path(infernel.__file__).parents[2]
# Hopper's 4-bit kernels take these sizes, and there is more than one group.
M, K, N, GROUP = 5, 256, 64, 128
E4M3 = torch.float8_e4m3fn


def public_names(module):
    """Those that it exports, defines, or takes from a public module of compat."""
    names = set(getattr(module, "__all__", [])) | ({"__version__"} & vars(module).keys())
    if not module.__name__.startswith("infernel.compat"):
        return names
    for node in ast.parse(inspect.getsource(module)).body:
        targets = [part for target in getattr(node, "targets", []) for part in getattr(target, "elts", [target])]
        names |= {target.id for target in targets if isinstance(target, ast.Name)}
    for name, item in vars(module).items():
        home = getattr(item, "__module__", None) or ""
        if home.startswith("infernel.compat.") and "._" not in home:
            names.add(name)
    return {name for name in names if name == "__version__" or not name.startswith("_")}


def list_names():
    compat = [module.name for module in pkgutil.walk_packages(infernel.compat.__path__, "infernel.compat.")]
    ours = ["infernel", "infernel.models", "infernel.compat", *(name for name in compat if "._" not in name)]
    modules = {f"{name}:": importlib.import_module(name) for name in ours} | {"infernel:packing.": infernel.packing}
    roots = *interface.LIBRARIES, "inference_ops_cuda"
    modules |= {f"{name}:": module for name, module in sys.modules.items() if name.partition(".")[0] in roots}
    keys = []
    for prefix, module in modules.items():
        keys.append(prefix.rstrip("."))
        names = public_names(module) if hasattr(module, "__file__") else {n for n in vars(module) if n[0] != "_"}
        for name in sorted(names):
            keys.append(prefix + name)
            if isinstance(item := getattr(module, name), type) and not issubclass(item, (tuple, Exception)):
                special = "__call__", "__enter__", "__exit__"
                keys += [f"{prefix}{name}.{member}" for member in vars(item) if member[0] != "_" or member in special]
    return keys


def record_interface(path):
    entries = interface.describe_everything(list_names).items()
    path.write_text("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries) + "\n}\n")


def record_formats(path):
    """Calls that write each format and calls that read it, with their results."""
    calls = {}

    def call(label, function, *arguments, **options):
        with infernel.use_backend("float64"):
            result = pkgutil.resolve_name(f"infernel:{function}")(*arguments, **options)
        calls[f"{label}: {function}"] = function, arguments, options, result
        return result

    def pack(label, format, codes, *arguments, **options):
        packed = call(label, f"packing.pack_{format}", codes, *arguments, **options)
        assert call(label, f"packing.unpack_{format}", packed, *arguments, **options).equal(codes)
        calls[f"{label}: packing.unpack_{format}"] = f"packing.unpack_{format}", (packed, *arguments), options, codes
        return packed

    def codes(bits, *shape):
        return torch.randint(2**bits, shape, dtype=torch.uint8)

    def scales(*shape):
        return (torch.rand(shape) + 0.5) / 64

    x, steps, order = torch.randn(M, K).half(), scales(K // GROUP, N).half(), torch.randperm(K)
    for bits in 2, 3, 4, 8:
        label, values = f"GPTQ {bits}", codes(bits, K, N)
        zeros = pack(f"{label} zeros", "gptq", codes(bits, N, K // GROUP), bits).T.contiguous()
        plain = pack(label, "gptq", values, bits)
        call(label, "gptq_matmul", x, plain, steps, zeros, bits=bits)
        shuffled = pack(f"{label} shuffled", "gptq", values, bits, shuffled=True)
        call(f"{label} shuffled", "gptq_matmul", x, shuffled, steps, zeros, bits=bits, shuffled=True, zero_offset=0)
        if bits == 4:
            weight = call("act-order", "packing.shuffle_gptq", plain, 4, order)
            call("act-order", "gptq_matmul", x, weight, steps, zeros, shuffled=True, permutation=order)
            call("group index", "gptq_matmul", x, plain, steps, zeros, groups=order // GROUP)
            offsets = torch.tensor([0, 2, M], dtype=torch.int32)
            stacks = {"weight_scales": torch.stack([steps, steps.flip(1)]), "weight_zeros": torch.stack([zeros] * 2)}
            call("4-bit experts", "grouped_matmul", x, torch.stack([shuffled, weight]), offsets, **stacks)

    values = codes(4, K, N)
    awq = pack("AWQ", "awq", values), steps, pack("AWQ zeros", "awq", codes(4, K // GROUP, N))
    call("AWQ", "awq_matmul", x, *awq)
    call("AWQ", "dequantize_awq", *awq)

    x_codes, x_scales = infernel.quantize(x, torch.int8)
    qserve = x_codes, pack("QServe", "qserve", values.T), x_scales, scales(N)
    call("QServe channels", "qserve_matmul", *qserve, x_sum=x.float().sum(1), weight_offset=8 * scales(N))
    step = codes(3, K // GROUP, N).to(torch.int8) + 1
    groups = {
        "group_scales": pack("QServe scales", "qserve_groups", step),
        "group_zeros": pack("QServe zeros", "qserve_groups", -step * codes(4, K // GROUP, N).to(torch.int8)),
    }
    call("QServe groups", "qserve_matmul", *qserve, **groups)

    # More rows than one tile of scales has, and a magnitude for each part of the matrix.
    tall = (torch.randn(160, 160) * (0.2 + 4 * torch.rand(5, 5)).kron(torch.ones(32, 32))).half()
    x = torch.randn(M, 160).half()
    weight, block_scales = call("NVFP4", "quantize_nvfp4", tall, 64.0)
    pack("NVFP4", "nvfp4", codes(4, 8, 32))
    call("NVFP4", "packing.swizzle_scales", call("NVFP4", "packing.unswizzle_scales", block_scales, 160, 10))
    x_codes, x_scales = infernel.quantize_nvfp4(x, 64.0)
    call("NVFP4", "nvfp4_matmul", x_codes, weight, x_scales, block_scales, torch.tensor([2.0**-12]))
    x_codes, x_scales = infernel.grouped_quantize_nvfp4(x, torch.full((2,), 64.0), offsets)
    x_scales.view(torch.uint8).clamp_(max=126)  # Its padding is not written.
    experts = torch.stack([weight, weight.flip(0)]), x_scales, torch.stack([block_scales] * 2)
    call("NVFP4 experts", "grouped_nvfp4_matmul", x_codes, *experts, torch.tensor([2.0**-12, 2.0**-11]), offsets)

    short = tall[:48].clone()
    for label, dtype in ("fp8", E4M3), ("int8", torch.int8):
        weight, weight_scales = call(label, "quantize", short, dtype)
        x_codes, x_scales = infernel.quantize(x, dtype)
        call(label, "scaled_matmul", x_codes, weight, x_scales, weight_scales)
        stacks = {"x_scales": x_scales, "weight_scales": torch.stack([weight_scales, weight_scales.flip(0)])}
        call(f"{label} experts", "grouped_matmul", x_codes, torch.stack([weight, weight.roll(1, 0)]), offsets, **stacks)
    call("fp8 tensor", "quantize_per_tensor", short)
    call("fp8 groups", "quantize", short, E4M3, 32)
    exponents = torch.zeros(len(short), 1, dtype=torch.int32)
    call("ue8m0", "quantize", short[:, :128], E4M3, 32, power_of_two=True, scales=exponents)
    x_codes, x_scales = infernel.quantize(torch.randn(M, K), E4M3, GROUP)
    call("fp8 blocks", "block_scaled_matmul", x_codes, torch.randn(144, K).to(E4M3), x_scales, scales(2, 2))
    function, arguments, options, result = calls["ue8m0: quantize"]
    calls["ue8m0: quantize"] = function, arguments, options | {"scales": torch.zeros_like(exponents)}, result
    torch.save(calls, path)


class Step(torch.nn.Module):
    """Pieces of a decode step. Those that make choices have inputs of their own, so that rounding flips none."""

    def forward(self, x, norm, cos_sin, keys, values, table, lengths, packed, steps, zeros, gate_up, down, logits):
        hidden = infernel.rms_norm(x, norm)
        query, key, value = infernel.gptq_matmul(hidden, packed, steps, zeros).view(-1, 4, 16).split([2, 1, 1], 1)
        query, key, keys, values = query.clone(), key.clone(), keys.clone(), values.clone()
        infernel.apply_rope(query, key, cos_sin, lengths - 1)
        infernel.write_cache(key, value, keys, values, table[:, 1] * 16 + lengths - 17)
        attended = infernel.paged_attention(query, keys, values, table, lengths, window=12)
        experts = infernel.fused_moe(hidden, gate_up, down, *infernel.route_tokens(logits[:, :4], 2))
        codes, scales = infernel.quantize(x, torch.int8)
        gram = infernel.scaled_matmul(codes, codes, scales, scales)
        tokens = infernel.sample(logits, top_k=1, seed=1)
        return attended, keys, experts, infernel.gated_activation(hidden), gram, tokens


def record_program(path, tensors_path):
    def floats(*shape, scale=1.0):
        return (torch.randn(shape) * scale).half()

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    caches = floats(6, 16, 1, 16), floats(6, 16, 1, 16), torch.randperm(6).view(3, 2), torch.tensor([17, 25, 32])
    weights = words(8, 64), floats(2, 64, scale=0.02), words(2, 8), floats(4, 32, 64, scale=0.1), floats(4, 64, 16)
    inputs = floats(3, 64), floats(64), floats(32, 16), *caches, *weights, torch.randn(3, 50)
    program = torch.export.export(Step(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, path)
    torch.save((inputs, Step()(*inputs)), tensors_path)


def record_bench(path):
    """The first row of each family, from the release's own run of `infernel bench --json`."""
    results = json.loads((CHECKOUT / "benchmarks/results/h100.json").read_text())
    results["rows"] = [next(rows) for _, rows in groupby(results["rows"], lambda row: row["family"])]
    path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    folder = Path(__file__).with_name(infernel.__version__)
    folder.mkdir()
    torch.manual_seed(0)
    record_interface(folder / "interface.json")
    record_formats(folder / "formats.pt")
    record_program(folder / "program.pt2", folder / "program_tensors.pt")
    record_bench(folder / "bench.json")
    shutil.copytree(CHECKOUT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
