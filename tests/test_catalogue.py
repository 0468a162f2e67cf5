"""What must hold for every op, over the samples in the catalogue."""

import inspect
import re
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
from batches import BATCHES, batches, tensors_by_name
from catalogue_cases import assert_identical, assert_op_matches, cases, dispatched_by, every_op, in_rotation

import infernel
from infernel.runtime.backend import TritonBackend
from infernel.runtime.gpu import INTERPRETER, describe_gpu
from infernel.runtime.plan import Scratch
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.compare import run_sample, touched_memory
from infernel.testing.inputs import Inputs

ONLY_FOR_COMPAT = {"gather_cos_sin", "pack_bits", "partitioned_attention"}

every_case = cases(lambda index, sample: sample.dtypes)
# The interpreter is slow, so there each sample takes only one of its dtypes.
every_kernel_case = every_case if torch.cuda.is_available() else cases(in_rotation)


def test_lists_every_public_op():
    functions = {name for name in infernel.__all__ if inspect.isfunction(getattr(infernel, name))}
    ops = functions - {"cache_view", "set_mode", "use_backend", "warm_up"}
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
    gpu = describe_gpu(kernel_device) if kernel_device.type == "cuda" else INTERPRETER
    # The interpreter's own plan already lacks fp8 and overlap, so there only the tiles shrink.
    older = replace(gpu, arch="sm_80" if gpu.capability else gpu.arch, shared_memory=min(gpu.shared_memory, 99 * 1024))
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


@dataclass(eq=False)
class OrdinaryLaunches:
    """Also adds up the scratch that the plans ask for."""

    scratch: list[Scratch] = field(default_factory=list)

    def prepare(self, call):
        from infernel.runtime.call import tensors_in
        from infernel.runtime.launcher import OrdinaryLauncher

        gpu = describe_gpu(call.device())
        launcher = OrdinaryLauncher(call.plan(gpu), tensors_in(vars(call).values()), gpu, call.device())
        self.scratch += launcher.scratch
        return launcher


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
    assert requested <= results + sum(scratch.numel * scratch.dtype.itemsize for scratch in planner.scratch)
