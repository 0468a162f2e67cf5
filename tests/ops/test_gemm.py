from dataclasses import replace
from functools import partial

import pytest
import torch
from catalogue_cases import H100, assert_op_matches, choices_of, scratch_of

from infernel import use_backend
from infernel.gemm.qserve import qserve_matmul
from infernel.gemm.scaled import block_scaled_matmul, scaled_matmul
from infernel.gemm.weight_only import gptq_matmul
from infernel.quant import packing
from infernel.runtime.backend import kernel_target, overriding, planning_for
from infernel.runtime.target import Feature, target_for
from infernel.testing.catalogue import CATALOGUE, find_entry
from infernel.testing.compare import relative_error
from infernel.testing.entry import Tolerance
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm


@pytest.mark.parametrize(
    ("word", "options"),
    [
        (0x76543210, {"groups": [0] * 8}),
        (0x75316420, {"shuffled": True}),
        (0x63724051, {"shuffled": True, "permutation": [1, 2, 5, 7, 0, 3, 4, 6]}),
    ],
)
def test_a_gptq_column_in_each_mode(word, options, device):
    with device:
        x, scales = torch.arange(1.0, 9).half()[None], torch.full((1, 8), 0.5).half()
        weight, zeros = torch.full((1, 8), word).int(), torch.tensor([[0x77777777]]).int()
        options = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()}
    assert gptq_matmul(x, weight, scales, zeros, **options).tolist() == [[-60] * 8]


def test_a_stored_zero_point_of_15_means_16(device):
    with device:
        x, weight, zeros = torch.ones(1, 8).half(), torch.zeros(1, 8).int(), torch.tensor([[-1]]).int()
    assert gptq_matmul(x, weight, x, zeros, shuffled=True).tolist() == [[-128] * 8]


def test_a_qserve_group(device):
    with device:
        codes, x = torch.zeros(64, 64, dtype=torch.uint8), torch.zeros(1, 64, dtype=torch.int8)
        scales, zeros = (torch.zeros(1, 64, dtype=torch.int8) for _ in range(2))
        one = torch.ones(1)
    codes[41, 54], x[0, 54], scales[0, 37], zeros[0, 37] = 3, 1, 14, -98
    out = qserve_matmul(x, packing.pack_qserve(codes), one, one, group_scales=scales, group_zeros=zeros)
    assert out[0].tolist() == [-56 * (n == 41) for n in range(64)]


def test_a_short_last_block_has_its_own_scale(device):
    with device:
        x, weight = (torch.ones(rows, 192).to(torch.float8_e4m3fn) for rows in (1, 129))
        scales = torch.tensor([[1.0, 1000]]), torch.tensor([[1.0, 2], [3, -4]])
    out = block_scaled_matmul(x, weight, *scales, dtype=torch.float32)
    assert out[0].tolist() == [128 + 64 * 2000] * 128 + [3 * 128 - 64 * 4000]


LARGE = {
    "scaled_matmul": partial(gemm.scaled_gemm, shape=(1100, 272, 144), bias=True),
    "block_scaled_matmul": partial(gemm.block_scaled_gemm, shape=(131, 400, 320)),
    "gptq_matmul": partial(gemm.gptq_gemm, shape=(270, 136, 192), group_size=64, shuffled=True),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_largest_tiles(name, kernel_device):
    here = kernel_target(kernel_device)
    one_sm = replace(here, arch="sm_90", sm_count=1, features=here.features & ~Feature.WGMMA)
    assert_op_matches(name, LARGE[name], torch.float16, kernel_device, planning_for(one_sm))
    (choice,) = choices_of(partial(find_entry(name).function, **LARGE[name](Inputs("meta", torch.float16))), one_sm)
    assert choice.config.block_m * choice.config.block_n >= 128 * 128


@pytest.mark.parametrize(("arch", "block_n"), [("sm_80", 128), ("sm_90", 256), ("sm_100", 256), ("sm_120", 128)])
def test_only_hopper_and_blackwell_take_the_largest_tiles(arch, block_n):
    arguments = gemm.scaled_gemm(Inputs("meta", torch.float16), (4096, 4112, 520), torch.int8)  # Too ragged for TMA.
    (choice,) = choices_of(partial(scaled_matmul, **arguments), target_for(arch, 132, H100.shared_memory))
    assert (choice.variant.name, choice.config.block_n) == ("portable", block_n)


EXPANDED = {
    "gptq_matmul": partial(gemm.gptq_gemm, shape=(7, 72, 192), group_size=48, shuffled=True),
    "awq_matmul": partial(gemm.awq_gemm, shape=(7, 72, 192), group_size=48),
    "qserve_matmul": partial(gemm.qserve_gemm, shape=(7, 96, 192), group_size=64),
    "nvfp4_matmul": partial(gemm.nvfp4_gemm, shape=(7, 136, 208)),
}


@pytest.mark.parametrize("name", EXPANDED)
def test_a_weight_that_is_expanded_first(name, kernel_device):
    assert_op_matches(name, EXPANDED[name], torch.float16, kernel_device, overriding(name, "decoded"))


@pytest.mark.parametrize("features", [64, 70])
def test_nvfp4_sums_are_exact_with_the_smallest_block_scales(features, kernel_device):
    """The kernel's operands are then deep among fp16's subnormals."""

    def make(inputs):
        arguments = gemm.nvfp4_gemm(inputs, (5, features, 256))
        for name in "x_scales", "weight_scales":
            arguments[name].view(torch.uint8).bitwise_and_(7)
        return arguments | {"alpha": inputs.tensor(2.0**10, torch.float32)}

    assert_op_matches("nvfp4_matmul", make, torch.float32, kernel_device)


def test_nvfp4_codes_that_are_not_aligned(kernel_device):
    def make(inputs):
        arguments = gemm.nvfp4_gemm(inputs, (3, 20, 80))
        return arguments | {"weight": inputs.poisoned(20, 43, dtype=torch.uint8)[:, 1:41].copy_(arguments["weight"])}

    assert_op_matches("nvfp4_matmul", make, torch.float16, kernel_device)


@pytest.mark.parametrize(("name", "make"), [*EXPANDED.items(), ("gptq_matmul", partial(gemm.gptq_gemm, bits=3))])
@pytest.mark.parametrize("tokens", [1, 256, 4096])
def test_weights_are_not_expanded_for_256_tokens_or_fewer(name, make, tokens):
    call = partial(find_entry(name).function, **make(Inputs("meta", torch.float16), shape=(tokens, 8192, 6144)))
    assert any(buffer.numel >= 8192 * 6144 for buffer in scratch_of(call, H100)) == (tokens > 256)


@pytest.mark.parametrize(("name", "make"), [("gptq_matmul", gemm.gptq_gemm), ("awq_matmul", gemm.awq_gemm)])
@pytest.mark.parametrize("group_size", [32, 64, 128, 6144])
@pytest.mark.parametrize("tokens", [1, 4096])
def test_hopper_reads_four_bits_in_place_in_the_usual_groups(name, make, group_size, tokens):
    pytest.importorskip("triton")
    arguments = make(Inputs("meta", torch.float16), (tokens, 8192, 6144), group_size=group_size)
    (choice,) = choices_of(partial(find_entry(name).function, **arguments), H100)
    assert choice.variant.name in ("hopper_small_m", "hopper_w4a16")


@pytest.mark.parametrize(
    ("name", "shape", "options", "variant", "declined", "reason"),
    [
        ("scaled", (64, 32768, 4096), {}, "hopper_tiled", "hopper", "tiles of another shape"),
        ("scaled", (512, 4096, 4096), {}, "hopper_tiled", "hopper", "tiles of another shape"),
        ("scaled", (4096, 4096, 4000), {}, "hopper_tiled", "hopper", "weight's K"),
        ("scaled", (4096, 4096, 4096), {"dtype": torch.float8_e4m3fnuz}, "portable", "hopper", "x is in an fp8 format"),
        ("gptq", (17, 4096, 4096), {}, "hopper_w4a16", "hopper_small_m", "x has more than 16 rows"),
        ("gptq", (1, 4096, 4096), {"group_size": 64}, "hopper_w4a16", "hopper_small_m", "weight's K or group_size"),
        ("gptq", (1025, 4096, 4096), {"bits": 8}, "hopper", "hopper_w4a16", "bits is 8"),
        ("gptq", (1025, 4104, 4096), {"group_size": 16}, "decoded", "hopper_w4a16", "group_size"),
        ("nvfp4", (17, 4096, 4096), {}, "portable", "decoded", "x has at most 1024 rows"),
    ],
)
def test_an_h100_says_why_it_passed_over_a_variant(name, shape, options, variant, declined, reason):
    pytest.importorskip("triton")
    make = {"scaled": gemm.scaled_gemm, "gptq": gemm.gptq_gemm, "nvfp4": gemm.nvfp4_gemm}[name]
    arguments = make(Inputs("meta", torch.float16), shape, **options)
    (choice,) = choices_of(partial(find_entry(f"{name}_matmul").function, **arguments), H100)
    assert choice.variant.name == variant
    assert choice.declined[declined].startswith(reason)


@pytest.mark.parametrize(
    ("name", "make", "change", "message"),
    [
        ("gptq_matmul", gemm.gptq_gemm, lambda a: {"bits": 5}, "bits must be 2, 3, 4 or 8"),
        ("gptq_matmul", gemm.gptq_gemm, lambda a: {"bits": 3}, "weight must hold whole 3-bit codes"),
        ("gptq_matmul", gemm.gptq_gemm, lambda a: {"weight": a["weight"][:, :60]}, "fill whole words"),
        ("gptq_matmul", gemm.gptq_gemm, lambda a: {"scales": a["scales"][:1].repeat(3, 1)}, "divides K = 256"),
        ("qserve_matmul", gemm.qserve_gemm, lambda a: {"x": a["x"][:, :48]}, "x must have a multiple of 32"),
        ("qserve_matmul", gemm.qserve_gemm, lambda a: {"weight": a["weight"][:48]}, "multiple of 32 rows"),
        ("qserve_matmul", gemm.qserve_gemm, lambda a: {"weight": a["weight"][::2]}, "weight must be contiguous"),
        ("qserve_matmul", gemm.qserve_gemm, lambda a: {"x_sum": None}, "be given together"),
        ("nvfp4_matmul", gemm.nvfp4_gemm, lambda a: {"x": a["x"][:, :12]}, "x must hold a multiple of 16"),
        ("scaled_matmul", gemm.scaled_gemm, lambda a: {"x_scale": a["x_scale"].view(2, 2)}, "x_scale must be a vec"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(name, make, change, message):
    arguments = make(Inputs("cpu", torch.float16), (4, 64, 256))
    with pytest.raises(ValueError, match=message):
        find_entry(name).function(**arguments | change(arguments))


BENCHMARKS = [
    pytest.param(entry, case, id=f"{entry.name}-{case.case}")
    for entry in CATALOGUE
    if entry.family == "gemm"
    for case in entry.benchmarks
]


@pytest.mark.gpu
@pytest.mark.parametrize(("entry", "case"), BENCHMARKS)
def test_every_element_at_production_size(entry, case):
    arguments = case.make(Inputs("cuda", case.dtype))
    if arguments["x"].dtype == torch.float8_e4m3fn:
        # Whole numbers, whose sums Hopper's short accumulator holds exactly.
        for name in "x", "weight":
            arguments[name].copy_(arguments[name].float().round())
    actual = entry.function(**arguments).clone()
    with use_backend("float64"):
        expected = entry.function(**arguments)
    # The samples' allowance for the sum in fp32, grown with its length.
    absolute, relative = entry.tolerances[case.dtype]
    assert relative_error(actual, expected, Tolerance(8 * absolute, relative)) <= 1


@pytest.mark.gpu
def test_fp8_sums_keep_about_14_bits():
    arguments = gemm.scaled_gemm(Inputs("cuda", torch.float32), (128, 256, 4096), whole=False)
    one = torch.ones(1, device="cuda")
    x, weight = arguments["x"], arguments["weight"]
    expected = x.double() @ weight.double().T
    error = (scaled_matmul(x, weight, one, one, dtype=torch.float32) - expected).abs().max()
    # Each of the 128 instructions along K may lose the last place of a sum as large as the largest result.
    assert error <= 128 * 2**-13 * expected.abs().max()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    arguments = gemm.scaled_gemm(Inputs("cuda", torch.float16), (3, 5, 256), torch.int8)
    expected = scaled_matmul(**arguments).clone()
    arguments["out"].fill_(torch.nan)
    memory = torch.empty(5, 2**30, dtype=torch.int8, device="cuda")
    spread = {"x": memory[::2, :256].copy_(arguments["x"]), "weight": memory[:, 256:512].copy_(arguments["weight"])}
    assert torch.equal(scaled_matmul(**arguments | spread), expected)


@pytest.mark.parametrize("format", ["int8", "4 bits"])
def test_only_the_result_is_rounded_to_fp16(format, device):
    """Each half of K, the product of the scales and the sum before the bias are all past fp16's range."""
    with device:
        signs, bias = torch.tensor([1, -1]).repeat_interleave(1024)[None], torch.full((8,), -65504.0).half()
        signs[0, -1] = 1
        if format == "int8":
            scales = torch.tensor([256.0]).half(), torch.tensor([256.0]).half()
            x, weight = signs.char(), torch.ones(8, 2048).char()
            weight[:, 0] = 0
            out = scaled_matmul(x, weight, *scales, bias, dtype=torch.float16)
        else:
            weight, zeros = packing.pack_gptq(torch.ones(2048, 8).int()), torch.zeros(1, 1).int()
            out = gptq_matmul(128 * signs.half(), weight, torch.full((1, 8), 256.0).half(), zeros, bias, zero_offset=0)
    assert out.tolist() == [[32] * 8]
