"""No op holds an intermediate to fp16's range.

Each op gets fp16 inputs at the top or the bottom of that range, where sums, squares and products leave it. Another
input is scaled to bring the result back. The oracle is the op on the same values as fp32 tensors, in double precision.
"""

import math

import pytest
import torch
from batches import BATCHES, batches, map_tensors, tensors_by_name

from infernel import use_backend
from infernel.runtime.backend import TritonBackend, backend_for
from infernel.testing.inputs import Inputs

# The exponent that an input's largest value gets.
ENDS = {"large": 15, "small": -11}
# Of a row's largest value. It allows a few roundings, and no lost term.
TOLERANCE = 2**-8
EXEMPT = {
    "advance_step": "it has only integers",
    "build_tree": "it has only integers",
    "matmul_and_activation": "it rounds the GEMM's result, as two calls do",
    "matmul_and_rms_norm": "likewise",
    "matmul_and_rope": "likewise",
    "pack_bits": "it has only integers",
    "sort_by_expert": "it has only integers",
    "verify_tree_greedy": "it has only integers",
    "verify_tree_sampling": "it refuses 16-bit probabilities",
    "vertical_slash_index": "it has only integers",
}
# These refuse fp32, so their oracle has only its arithmetic in double precision. So has that of lightning attention,
# whose formula rounds to the inputs' precision.
ONLY_16_BITS = {"scaled_matmul dense", "gptq_matmul", "awq_matmul", "qserve_matmul", "dequantize_awq"}
ONLY_16_BITS |= {"fused_moe int4", "lightning_attention"}


def peak_of(tensor):
    return tensor.float().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


def exponent_of(*tensors):
    return math.frexp(max(map(peak_of, tensors), default=0))[1] - 1


def move(tensor, exponent):
    """Scales it by a power of two, so that its largest value has that exponent, or the nearest that its dtype has."""
    lowest, highest = (-14, 15) if tensor.dtype == torch.float16 else (-60, 60)
    tensor.copy_(tensor.double() * 2.0 ** (max(lowest, min(exponent, highest)) - exponent_of(tensor)))


def floats(tensors):
    """Without the outputs that are still all NaN."""
    return [x for x in tensors.values() if x.dtype in (torch.float16, torch.float32) and peak_of(x)]


def same(a, b):
    a, b = (x.double() if x.is_floating_point() else x for x in (a, b))
    return ((a == b) | (a.isnan() & b.isnan())).all()


def true_results(batch, arguments):
    """What the call returns or changes, by name."""
    widens = batch.name not in ONLY_16_BITS
    before = tensors_by_name(arguments)
    arguments = map_tensors(lambda x: x.float() if widens and x.dtype == torch.float16 else x.clone(), arguments)
    with use_backend("float64"):
        after = tensors_by_name(arguments, batch.function(**arguments))
    return {name: x for name, x in after.items() if name not in before or not same(x, before[name])}


def push(batch, arguments, chosen, end):
    """Moves the `chosen` inputs to that end of the range, and the others until the results fit. Returns those."""
    inputs = floats(tensors_by_name(arguments))
    for tensor in inputs[chosen]:
        move(tensor, ENDS[end])
    results = true_results(batch, arguments)
    for tensor in reversed([x for x in inputs if x is not inputs[chosen][0]]):
        if -8 <= (size := exponent_of(*floats(results))) < 15:
            break
        saved = tensor.clone()
        move(tensor, exponent_of(tensor) - size + (12 if size > 0 else -4))
        trial = true_results(batch, arguments)
        if abs(exponent_of(*floats(trial))) < abs(size):
            results = trial
        else:
            tensor.copy_(saved)
    return results


def agrees(actual, expected):
    """Wherever `actual` can hold the true value. Codes and indices are exact."""
    if actual.itemsize == 1 or not actual.is_floating_point():
        return same(actual, expected)
    got, want = (torch.atleast_1d(x.double()) for x in (actual, expected))
    limits = torch.finfo(actual.dtype)
    fits = want.abs() < limits.max * (1 - TOLERANCE)
    row_max = want.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).clamp(max=limits.max)
    allowed = TOLERANCE * row_max + limits.tiny * limits.eps
    return ((got - want).abs() <= allowed)[fits].all()


@pytest.mark.parametrize("end", ENDS)
@batches(lambda batch: batch.entry.name not in EXEMPT and batch.dtypes != (torch.bfloat16,))
def test_intermediates_may_leave_fp16s_range(batch, end, device):
    count = len(floats(tensors_by_name(batch.make(Inputs(device, torch.float16), 1))))
    assert count, "an op with no float input belongs in EXEMPT"
    choices = [slice(index, index + 1) for index in range(count)] + [slice(0, count)] * (count > 1)
    is_interpreted = device.type == "cpu" and isinstance(backend_for(device), TritonBackend)
    # The interpreter has time for one: all inputs large, or the first one small.
    for chosen in [choices[-1 if end == "large" else 0]] if is_interpreted else choices:
        arguments = batch.make(Inputs(device, torch.float16), 1)
        if end == "large" and batch.entry.name in ("paged_attention", "varlen_attention"):
            # q . k still leaves the range. Unscaled it would be 1e10, where fp32 itself is off by hundreds.
            arguments["scale"] = 2.0**-16
        expected = push(batch, arguments, chosen, end)
        assert expected
        actual = tensors_by_name(arguments, batch.function(**arguments))
        wrong = [name for name in expected if not agrees(actual[name], expected[name])]
        assert not wrong, f"{wrong}, with float inputs {chosen.start} to {chosen.stop - 1} {end}"


def test_every_exemption_names_an_op():
    assert EXEMPT.keys() <= {batch.entry.name for batch in BATCHES}
