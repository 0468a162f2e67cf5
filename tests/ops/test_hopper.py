"""The Gluon kernels. The interpreter cannot run them, so without a Hopper GPU only their choice is tested."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from catalogue_cases import H100, assert_op_matches, launches_of
from operands import head_major

from infernel.testing.catalogue import find_entry
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm
from infernel.testing.ops.attention import packed_sequences, paged_batch
from infernel.testing.ops.cache import E4M3, E5M2
from infernel.testing.ops.mla import mla_batch
from infernel.testing.ops.moe_gemms import grouped_gemm

pytest.importorskip("triton")

BF16, FP16 = torch.bfloat16, torch.float16
RAGGED = [3000, 9000, 77, 0, 5, 700], [900, 1, 77, 3, 0, 333]


MIXED = [6000, *range(900, 5000, 100)], [200] + [1] * 41


def prefill(lengths, queries, heads=(32, 8), size=128, **options):
    return partial(paged_batch, lengths=lengths, queries=queries, heads=heads, size=size, **options)


def negative_scales_by_sequence(inputs, **options):
    arguments = prefill(*RAGGED, heads=(8, 2), fp8=E4M3, **options)(inputs)
    return arguments | {
        name: inputs.normal(6, 2, dtype=torch.float32, std=0.05) for name in ("key_scale", "value_scale")
    }


def left_padded(inputs):
    arguments = prefill([3000, 500, 77], [900, 1, 40], heads=(8, 2), hostile=False, window=700)(inputs)
    padding = inputs.tensor([1005, 3, 37])
    return arguments | {"key_starts": padding, "seq_lens": arguments["seq_lens"] - padding}


def keys_beside_values(inputs):
    """As vLLM keeps them."""
    arguments = prefill(*RAGGED, heads=(8, 2), page_size=64, layouts=("HND", "HND"))(inputs)
    both = torch.cat([arguments[name].transpose(1, 2) for name in ("key_cache", "value_cache")], 3).transpose(1, 2)
    return arguments | {"key_cache": both[..., :128], "value_cache": both[..., 128:]}


def packed(sizes, **options):
    return partial(packed_sequences, queries=[700, 1, 0, 130, 1500], heads=(4, 4), sizes=sizes, **options)


def packed_head_major(inputs):
    arguments = packed((64, 128), keys=[900, 300, 5, 100, 1500], causal=True)(inputs)
    names = "query", "key", "value", "out"
    return arguments | {name: head_major(arguments[name]) for name in names}


def rotary_keys_apart(inputs):
    arguments = mla_batch(inputs, [3000, 128, 191], [2, 1, 5], heads=64, page_size=128)
    return arguments | {"cache": arguments["cache"][..., :512], "rope_cache": arguments["cache"][..., 512:].clone()}


def grouped(kind):
    return partial(grouped_gemm, kind=kind, counts=(0, 700, 1, 0, 128, 129, 300, 0), n=4096, k=384)


def offsets_out_of_range(inputs):
    arguments = grouped("float")(inputs)
    arguments["offsets"][0], arguments["offsets"][-2:] = -9, 2**30
    return arguments


def gptq(*shape, **options):
    return partial(gemm.gptq_gemm, shape=shape, **options)


def gptq_views(inputs, tokens):
    whole = gemm.gptq_gemm(inputs, (tokens, 384, 512), shuffled=True, zero_offset=0)
    views = {name: whole[name][:, 32:352] for name in ("weight", "scales", "out")}
    return whole | views | {"zeros": whole["zeros"][:, 4:44], "x": inputs.normal(tokens, 640)[:, 64:576]}


def awq(*shape, **options):
    return partial(gemm.awq_gemm, shape=shape, **options)


def awq_views(inputs, tokens):
    whole = gemm.awq_gemm(inputs, (tokens, 384, 512))
    views = {name: whole[name][:, 32:352] for name in ("scales", "out")}
    views |= {name: whole[name][:, 4:44] for name in ("weight", "zeros")}
    return whole | views | {"x": inputs.normal(tokens, 640)[:, 64:576]}


def act_order(inputs):
    return gemm.gptq_gemm(inputs, (40, 256, 256), shuffled=True, permutation=inputs.permutation(256))


def gemm_of_views(inputs):
    whole = gemm.scaled_gemm(inputs, (1930, 4352, 672))
    views = {name: whole[name][:, 16:656] for name in ("x", "weight")}
    features = {"weight": views["weight"][8:4104], "weight_scale": whole["weight_scale"][8:4104]}
    return whole | views | features | {"out": whole["out"][:, 8:4104]}


BY_KERNEL = {
    "hopper_attention_kernel": {
        "ragged prefill": ("paged_attention", BF16, prefill(*RAGGED)),
        "ragged prefill, head size 64": ("paged_attention", FP16, prefill(*RAGGED, heads=(28, 4), size=64)),
        "ragged prefill, head size 256": ("paged_attention", BF16, prefill(*RAGGED, heads=(16, 8), size=256)),
        "a split chunk": ("paged_attention", BF16, prefill([9000], [40])),
        "a split chunk, head size 256": ("paged_attention", FP16, prefill([9000], [90], heads=(2, 1), size=256)),
        "a chunk among decodes": ("paged_attention", BF16, prefill(*MIXED, per_head=["sinks"])),
        "a few queries each": ("paged_attention", FP16, prefill([9000, 20, 3000] * 3, [5] * 9, page_size=48)),
        "two lists": ("paged_attention", FP16, prefill([50, 9, 200] * 400, [3, 9, 1] * 400, (4, 2), 16)),
        "window, sinks": ("paged_attention", BF16, prefill(*RAGGED, (16, 2), 64, window=128, per_head=["sinks"])),
        "a split window": ("paged_attention", FP16, prefill([9000], [70], (4, 1), window=5000, lookahead=9)),
        "softcap": ("paged_attention", FP16, prefill(*RAGGED, (4, 2), 256, softcap=50.0, scale=0.25)),
        "ALiBi, head size 96": (
            "paged_attention",
            FP16,
            prefill(*RAGGED, (5, 5), 96, per_head=["alibi_slopes"], scale=-0.1),
        ),
        "e4m3": ("paged_attention", BF16, prefill(*MIXED, fp8=E4M3)),
        "e5m2, head size 96": ("paged_attention", FP16, prefill(*RAGGED, (6, 2), 96, fp8=E5M2, window=300)),
        "e4m3, head size 256": ("paged_attention", BF16, partial(negative_scales_by_sequence, size=256)),
        "fp8 queries": ("paged_attention", BF16, partial(negative_scales_by_sequence, fp8_query=True)),
        "heads first, pages of 256": (
            "paged_attention",
            BF16,
            prefill(*RAGGED, (8, 2), page_size=256, layouts=("HND", "HND")),
        ),
        "pages of 64, window, head size 96": (
            "paged_attention",
            FP16,
            prefill(*RAGGED, (4, 2), 96, page_size=64, window=700),
        ),
        "keys beside values": ("paged_attention", BF16, keys_beside_values),
        "left padding": ("paged_attention", BF16, left_padded),
        "packed, 192 and 128": ("varlen_attention", BF16, packed((192, 128), causal=True)),
        "packed, head size 72": ("varlen_attention", FP16, packed((72, 72))),
        "packed, window on both sides": ("varlen_attention", BF16, packed((80, 40), window=200)),
        "packed, head-major": ("varlen_attention", FP16, packed_head_major),
        "300 short prompts": ("paged_attention", BF16, prefill([50] * 300, [40] * 300)),
    },
    "hopper_mla_kernel": {
        "many sequences": ("mla_attention", BF16, partial(mla_batch, lengths=[500, 0, 33] * 50, heads=128)),
        "a split sequence": ("mla_attention", FP16, partial(mla_batch, lengths=[9000, 1, 64], heads=32)),
        "pages of 128, rotary keys apart": ("mla_attention", BF16, rotary_keys_apart),
        "queries": ("mla_attention", BF16, partial(mla_batch, lengths=[400, 2, 150], queries=[4, 4, 90], page_size=5)),
    },
    "sm90_tiled_gemm_kernel": {
        "fewer rows than a tile": ("scaled_matmul", BF16, partial(gemm.scaled_gemm, shape=(45, 1288, 8208), bias=True)),
        "one block": ("block_scaled_matmul", FP16, partial(gemm.block_scaled_gemm, shape=(1030, 8192, 128))),
        "blocks, 5 rows": ("block_scaled_matmul", BF16, partial(gemm.block_scaled_gemm, shape=(5, 7168, 640))),
        "blocks, 5 rows, split": ("block_scaled_matmul", FP16, partial(gemm.block_scaled_gemm, shape=(5, 2112, 7168))),
        "blocks, 29 rows, split": ("block_scaled_matmul", BF16, partial(gemm.block_scaled_gemm, shape=(29, 520, 4240))),
        "blocks, a short one": ("block_scaled_matmul", FP16, partial(gemm.block_scaled_gemm, shape=(1001, 2112, 400))),
    },
    "sm90_gemm_kernel": {
        "fp8": ("scaled_matmul", BF16, partial(gemm.scaled_gemm, shape=(2001, 4096, 640), bias=True)),
        "int8": ("scaled_matmul", FP16, partial(gemm.scaled_gemm, shape=(2001, 4096, 640), dtype=torch.int8)),
        "one step": ("scaled_matmul", BF16, partial(gemm.scaled_gemm, shape=(65, 33792, 128), dtype=torch.int8)),
        "views": ("scaled_matmul", BF16, gemm_of_views),
        "blocks": ("block_scaled_matmul", BF16, partial(gemm.block_scaled_gemm, shape=(2001, 4096, 640), bias=True)),
        "expanded GPTQ": ("gptq_matmul", FP16, gptq(1101, 4096, 640, bits=8)),
        "expanded QServe": ("qserve_matmul", FP16, partial(gemm.qserve_gemm, shape=(1101, 4096, 640))),
        "experts, one fp8 block": ("grouped_matmul", BF16, partial(grouped("fp8 blocks"), k=128)),
        "experts": ("grouped_matmul", BF16, grouped("float")),
        "experts, fp8 blocks": ("grouped_matmul", FP16, grouped("fp8 blocks")),
        "experts, offsets out of range": ("grouped_matmul", BF16, offsets_out_of_range),
    },
    "sm90_w4a16_small_m_kernel": {
        "4 bits, 3 tokens": ("gptq_matmul", FP16, gptq(3, 14336, 1280, shuffled=True)),
        "4 bits, 8 tokens, plain": ("gptq_matmul", FP16, gptq(8, 192, 768, group_size=256, bias=True)),
        "4 bits, 13 tokens, deep": ("gptq_matmul", BF16, gptq(13, 288, 4480, shuffled=True)),
        "4 bits, 9 tokens, views": ("gptq_matmul", FP16, partial(gptq_views, tokens=9)),
    },
    "sm90_nvfp4_small_m_kernel": {
        "NVFP4, 3 tokens": ("nvfp4_matmul", BF16, partial(gemm.nvfp4_gemm, shape=(3, 14336, 1280))),
        "NVFP4, 16 tokens, deep": ("nvfp4_matmul", FP16, partial(gemm.nvfp4_gemm, shape=(16, 416, 4480), bias=True)),
        "NVFP4, one step": ("nvfp4_matmul", torch.float32, partial(gemm.nvfp4_gemm, shape=(9, 160, 128))),
    },
    "sm90_w4a16_kernel": {
        "4 bits, split along K": ("gptq_matmul", FP16, gptq(17, 6080, 4096, shuffled=True, bias=True)),
        "4 bits, four warpgroups": ("gptq_matmul", BF16, gptq(61, 28608, 512, group_size=256, shuffled=True)),
        "4 bits, 32 tokens, four warpgroups": ("gptq_matmul", FP16, gptq(32, 28672, 128)),
        "4 bits, 1 token, groups of 32": ("gptq_matmul", BF16, gptq(1, 1368, 5472, group_size=32, shuffled=True)),
        "4 bits, split tiles of 64": ("gptq_matmul", BF16, gptq(500, 576, 4096, shuffled=True)),
        "4 bits, split tiles of 128": ("gptq_matmul", FP16, gptq(500, 1024, 14336)),
        "4 bits, split tiles of 256": ("gptq_matmul", BF16, gptq(4001, 64, 14336, bias=True)),
        "4 bits, one group": ("gptq_matmul", BF16, gptq(100, 18944, 384, group_size=384)),
        "4 bits, one step": ("gptq_matmul", FP16, gptq(3000, 2048, 128)),
        "4 bits, overlapping tiles": ("gptq_matmul", BF16, gptq(1801, 4032, 640, bias=True)),
        "4 bits, 150 tokens, views": ("gptq_matmul", FP16, partial(gptq_views, tokens=150)),
        "4 bits, act-order": ("gptq_matmul", FP16, act_order),
        "4 bits, odd sizes": ("gptq_matmul", BF16, gptq(70, 1368, 2888, group_size=32, shuffled=True, bias=True)),
        "AWQ, 1 token, deep": ("awq_matmul", BF16, awq(1, 1024, 14336)),
        "AWQ, 8 tokens, views": ("awq_matmul", FP16, partial(awq_views, tokens=8)),
        "AWQ, 16 tokens, one group": ("awq_matmul", FP16, awq(16, 18944, 1376, group_size=1376)),
        "AWQ, 29 tokens, groups of 32": ("awq_matmul", BF16, awq(29, 2880, 2880, group_size=32, bias=True)),
        "AWQ, split along K": ("awq_matmul", FP16, awq(48, 2880, 2880, group_size=64, bias=True)),
        "AWQ, four warpgroups": ("awq_matmul", BF16, awq(61, 28608, 512, group_size=256)),
        "AWQ, three warpgroups": ("awq_matmul", FP16, awq(1000, 6144, 640)),
        "AWQ, overlapping tiles": ("awq_matmul", BF16, awq(1801, 4032, 640, group_size=64, bias=True)),
        "AWQ, odd sizes": ("awq_matmul", FP16, awq(150, 1368, 1368, group_size=1368)),
    },
}
CASES = {name: case for cases in BY_KERNEL.values() for name, case in cases.items()}


def kernels_on_an_h100(op, arguments):
    return [launch.kernel.__name__ for launch in launches_of(partial(find_entry(op).function, **arguments), H100)]


@pytest.mark.parametrize(("kernel", "name"), [(kernel, name) for kernel in BY_KERNEL for name in BY_KERNEL[kernel]])
def test_is_chosen_on_an_h100(kernel, name):
    op, dtype, make = CASES[name]
    assert kernel in kernels_on_an_h100(op, make(Inputs("meta", dtype)))


@pytest.mark.parametrize(
    "view", [lambda weight: weight[:1].expand_as(weight), lambda weight: weight.repeat(1, 2, 1)[:, :4096]]
)
def test_experts_that_are_not_one_tall_matrix_take_the_portable_kernel(view):
    arguments = grouped("float")(Inputs("meta", BF16))
    assert kernels_on_an_h100("grouped_matmul", arguments | {"weight": view(arguments["weight"])}) == [
        "grouped_gemm_kernel"
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "dtype", "make"), CASES.values(), ids=CASES)
def test_matches_the_float64_reference(op, dtype, make, hopper):
    assert_op_matches(op, make, dtype, "cuda")


@pytest.mark.gpu
def test_a_descriptor_can_be_the_first_work_of_a_thread(hopper):
    op, dtype, make = CASES["fp8"]
    first, second = (partial(find_entry(op).function, **make(Inputs("cuda", dtype))) for _ in range(2))
    expected = first()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(second).result(), expected)
