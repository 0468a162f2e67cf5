"""What must hold for every op, over the samples in the catalogue."""

import inspect
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from batches import BATCHES, batches, tensors_by_name
from catalogue_cases import assert_identical, assert_op_matches, cases, dispatched_by, every_op, in_rotation

import infernel
from infernel.runtime.backend import Prepared, TritonBackend, kernel_target
from infernel.runtime.plan import ceil_div
from infernel.runtime.target import target_for
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.compare import run_sample, touched_memory
from infernel.testing.inputs import Inputs

ONLY_FOR_COMPAT = {"gather_cos_sin", "pack_bits", "partitioned_attention"}

every_case = cases(lambda index, sample: sample.dtypes)
# The interpreter is slow, so there each sample takes only one of its dtypes.
every_kernel_case = every_case if torch.cuda.is_available() else cases(in_rotation)


def test_lists_every_public_op():
    functions = {name for name in infernel.__all__ if inspect.isfunction(getattr(infernel, name))}
    ops = functions - {"cache_view", "explain", "set_mode", "use_backend", "warm_up"}
    assert {entry.name for entry in CATALOGUE} == ops | ONLY_FOR_COMPAT


@batches(lambda batch: batch.function is not batch.entry.function)
def test_the_catalogues_extended_form_is_the_public_op_by_default(batch):
    public, extended = (batch.arguments("cpu", 3) for _ in range(2))
    expected = tensors_by_name(public, batch.function(**public))
    assert_identical(tensors_by_name(extended, batch.entry.function(**extended)), expected)


def test_the_types_that_ops_return_are_public():
    results = {inspect.signature(entry.function).return_annotation for entry in CATALOGUE}
    own = {kind.__name__ for kind in results if getattr(kind, "__module__", "").startswith("infernel.")}
    assert "DraftTree" in own
    assert own <= set(infernel.__all__)


def test_every_op_has_a_batch():
    assert {batch.entry.name for batch in BATCHES} == {entry.name for entry in CATALOGUE}


@every_case
def test_pytorch_matches_the_float64_reference(entry, sample, dtype):
    assert_op_matches(entry.name, sample.make, dtype, "cpu", "torch")


@every_kernel_case
def test_the_kernel_matches_the_float64_reference(entry, sample, dtype, kernel_device):
    assert_op_matches(entry.name, sample.make, dtype, kernel_device, "triton")


@cases(lambda index, sample: sample.dtypes[:1] if sample.every_target else [])
def test_matches_on_the_paths_that_an_older_gpu_takes(entry, sample, dtype, kernel_device):
    own = kernel_target(kernel_device)
    # The interpreter's own plan already lacks fp8 and PDL, so there only the tiles shrink.
    older = target_for("sm_80", own.sm_count, own.shared_memory) if own.vendor == "nvidia" else own
    older = replace(older, shared_memory=min(own.shared_memory, 99 * 1024))
    assert_op_matches(entry.name, sample.make, dtype, kernel_device, TritonBackend(older))


@every_op
def test_a_bad_tensor_is_named_and_nothing_is_written(entry, sample, dtype):
    expected = touched_memory(sample.make(Inputs("cpu", dtype)), None)
    for name in [name for name, value in sample.make(Inputs("cpu", dtype)).items() if isinstance(value, torch.Tensor)]:
        for spoil in (lambda tensor: tensor.to(torch.complex128)), (lambda tensor: "text"):
            arguments = sample.make(Inputs("cpu", dtype))
            with pytest.raises((TypeError, ValueError), match=rf"\b{re.escape(name)}\b"):
                entry.function(**arguments | {name: spoil(arguments[name])})
            assert_identical(touched_memory(arguments, None), expected)


@every_op
def test_declares_what_it_writes(entry, sample, dtype):
    for op, args in dispatched_by(partial(entry.function, **sample.make(Inputs("cpu", dtype)))):
        before = [[item.clone() for item in tensors_of(value)] for value in args]
        op(*args)
        declared = {
            item.untyped_storage().data_ptr()
            for parameter, value in zip(op._schema.arguments, args, strict=False)
            for item in tensors_of(value)
            if parameter.is_write
        }
        for parameter, value, copies in zip(op._schema.arguments, args, before, strict=False):
            for item, copy in zip(tensors_of(value), copies, strict=True):
                if item.untyped_storage().data_ptr() not in declared:
                    assert_identical({parameter.name: item}, {parameter.name: copy})


def tensors_of(value):
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, torch.Tensor)]


class OrdinaryLaunches:
    """Plans every call anew, and launches through Triton. It also adds up the scratch that the plans ask for."""

    def __init__(self):
        self.scratch_bytes = 0

    def prepare(self, call):
        from infernel.runtime.direct_launcher import CACHE_LINE
        from infernel.runtime.launcher import Launcher
        from infernel.runtime.template import Template

        template = Template(call, TritonBackend().target_for(call.device()))
        lines = (ceil_div(template.numbers[size] * dtype.itemsize, CACHE_LINE) for size, dtype in template.scratch)
        self.scratch_bytes += sum(lines) * CACHE_LINE
        return Prepared(Launcher(template, call.device()).runner(template.numbers))


@pytest.mark.gpu
@cases(in_rotation)
def test_the_cached_launch_gives_the_ordinary_launchs_bits(entry, sample, dtype):
    # The first call leaves a launcher behind, and its tensors stay alive so that the second has other addresses.
    kept = run_sample(entry, sample, Inputs("cuda", dtype, seed=1), "triton")
    cached = run_sample(entry, sample, Inputs("cuda", dtype), "triton")
    assert_identical(cached, run_sample(entry, sample, Inputs("cuda", dtype), OrdinaryLaunches()))
    del kept


@pytest.mark.gpu
@every_op
def test_allocates_only_its_result_and_planned_scratch(entry, sample, dtype):
    planner = OrdinaryLaunches()
    run_sample(entry, sample, Inputs("cuda", dtype), planner)
    call = partial(entry.function, **sample.make(Inputs("cuda", dtype)))
    call()
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    result = call()
    requested = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    results = sum(tensor.nbytes for tensor in touched_memory({}, result).values())
    assert requested <= results + planner.scratch_bytes
