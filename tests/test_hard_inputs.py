"""The kinds of input that break kernels, given to every op: odd strides, far offsets, and no or very many rows."""

import math
import mmap
import random
from functools import partial

import pytest
import torch
from batches import batches, map_tensors, tensors_by_name
from catalogue_cases import H100, assert_identical, assert_within, launches_of

import infernel
from infernel.testing.compare import poisoned_allocations, touched_memory
from infernel.testing.inputs import Inputs

# On a GPU each new layout is compiled, so one has to do.
SEEDS = [0] if torch.cuda.is_available() else [0, 1]
NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13.
# Tensors whose layout is part of a format. Any other is refused.
CONTIGUOUS = {
    "partitioned_attention": {"max_logits", "exp_sums", "partial_out"},
    "nvfp4_matmul": {"x_scales", "weight_scales"},
    "grouped_quantize_nvfp4": {"scales"},
    "grouped_nvfp4_matmul": {"x_scales", "weight_scales"},
    "qserve_matmul": {"weight"},
}


def rearranged(batch, arguments, rearrange):
    fixed = {name: arguments.pop(name) for name in CONTIGUOUS.get(batch.entry.name, ())}
    return map_tensors(rearrange, arguments) | fixed


def assert_matches_the_reference(batch, make, observe):
    found = []
    for backend in "triton", "float64":
        arguments = make(backend)
        with infernel.use_backend(backend), poisoned_allocations():
            found.append(observe(arguments, batch.function(**arguments)))
    assert_within(*found, batch.entry.tolerances)


def scattered(tensor, chance):
    """A copy with its dimensions stored in any order, with poisoned gaps, at any alignment."""
    order = chance.sample(range(tensor.ndim), tensor.ndim)
    strides, span = [0] * tensor.ndim, chance.choice([1, 1, 2])
    for dimension in order:
        strides[dimension], span = span, span * tensor.shape[dimension] + chance.choice([0, 0, 1, 16])
    start = chance.choice([0, 0, 1])
    buffer = Inputs(tensor.device, tensor.dtype).poisoned(start + span)
    return buffer[start:].as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize("seed", SEEDS)
@batches()
def test_any_batch_dtype_and_strides(batch, seed, kernel_device):
    def make(backend):
        chance = random.Random(f"{batch.entry.name} {seed}")
        arguments = batch.make(Inputs(kernel_device, chance.choice(batch.dtypes), seed), chance.choice([1, 2, 3, 5]))
        return rearranged(batch, arguments, partial(scattered, chance=chance))

    def observe(arguments, result):
        return touched_memory(arguments, None) | tensors_by_name({}, result)

    assert_matches_the_reference(batch, make, observe)


def far_apart(tensor):
    """A copy whose last row starts past 2^31 elements, though its stride fits in 32 bits.

    Untouched pages take no memory. As many again lie before it, where an offset that wraps round finds zeros.
    """
    if tensor.ndim == 0 or len(tensor) < 3:
        return tensor
    stride = (2**31 // (len(tensor) - 1) + 16) // 16 * 16
    size = 2**31 + stride * (len(tensor) - 1) + tensor[0].numel()
    memory = mmap.mmap(-1, size * tensor.itemsize, mmap.MAP_PRIVATE | NO_RESERVE)
    buffer = torch.frombuffer(memory, dtype=tensor.dtype)
    return buffer.as_strided(tensor.shape, (stride, *tensor[0].contiguous().stride()), 2**31).copy_(tensor)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can reach pages that are not there")
@batches()
def test_rows_past_32_bit_offsets(batch, kernel_device):
    def make(backend):
        arguments = batch.arguments(kernel_device, 3)
        return rearranged(batch, arguments, far_apart) if backend == "triton" else arguments

    assert_matches_the_reference(batch, make, tensors_by_name)


@batches(lambda batch: batch.by_row)
def test_no_rows(batch, device):
    arguments = map_tensors(lambda x: x[:0] if x.shape[:1] == (7,) else x, batch.arguments(device, 7))
    before = {name: memory.clone() for name, memory in touched_memory(arguments, None).items()}
    result = batch.function(**arguments)
    assert result is None or not len(result[0] if isinstance(result, tuple) else result)
    assert_identical(touched_memory(arguments, None), before)


@batches()
def test_the_batch_lies_along_the_first_axis_of_a_grid(batch):
    """The others stop at 65,535, so they must not grow with it."""
    pytest.importorskip("triton")
    calls = (partial(batch.function, **batch.arguments("meta", count)) for count in (1024, 4096))
    some, more = (max(math.prod(launch.grid[1:]) for launch in launches_of(call, H100)) for call in calls)
    assert more <= some
