"""No op's result depends on PyTorch's settings, on what was called before, or on being traced."""

from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial

import pytest
import torch
from batches import batches, tensors_by_name
from catalogue_cases import BEST_DEVICE, assert_identical, calls_of, cases, every_op, in_rotation
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import infernel
from infernel.runtime.backend import NOT_RUN
from infernel.runtime.overlap import overlaps_itself
from infernel.testing.compare import touched_memory
from infernel.testing.inputs import Inputs


@contextmanager
def unusual_settings(dtype=torch.float16):
    """All that an engine or a training script may have set."""
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision("medium")
        torch._C._set_deterministic_algorithms(True)
        for context in torch.device("meta"), torch.autocast(BEST_DEVICE, torch.bfloat16), torch.enable_grad():
            undo.enter_context(context)
        yield


class Steps(TorchDispatchMode):
    """PyTorch's operations inside our ops and around them, with their results' dtypes and devices."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "infernel":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = op(*args, **kwargs or {})
        if op is not torch.ops.aten.detach.default:
            self.steps += [(op, item.dtype, item.device) for item in tree_leaves(result) if torch.is_tensor(item)]
        return result


@cases(in_rotation)
def test_pytorchs_settings_change_no_step_of_the_pytorch_path(entry, sample, dtype):
    """Steps are compared as well as results, since a narrower dtype shows only with some values."""
    found = []
    for settings in ExitStack, ExitStack, unusual_settings:
        arguments = sample.make(Inputs(BEST_DEVICE, dtype))
        with infernel.use_backend("torch"), settings(), Steps() as recorder:
            result = entry.function(**arguments)
        found.append((touched_memory(arguments, None) | tensors_by_name({}, result), recorder.steps))
    # The first call is left out, since it also runs the op's check.
    _, (plain, plain_steps), (unusual, unusual_steps) = found
    assert unusual_steps == plain_steps
    assert_identical(unusual, plain)


@batches()
def test_pytorchs_settings_change_no_result(batch, device):
    plain, unusual = (batch.arguments(device, 2) for _ in range(2))
    with unusual_settings(torch.bfloat16):
        result = batch.function(**unusual)
    with torch.inference_mode():
        expected = batch.function(**plain)
    assert_identical(tensors_by_name(unusual, result), tensors_by_name(plain, expected))


def test_fp32_gemms_stay_exact_and_the_setting_is_kept():
    x, weight = (torch.full((rows, 256), 1 + 2**-12, device=BEST_DEVICE) for rows in (64, 256))
    offsets = torch.tensor([0, 64], device=BEST_DEVICE)
    with unusual_settings(), infernel.use_backend("torch"):
        out = infernel.grouped_matmul(x, weight[None], offsets)
        assert torch.get_float32_matmul_precision() == "medium"
    assert (out - 256.125).abs().max() < 1e-3


def test_a_draw_under_a_16_bit_default_is_a_possible_token(device):
    logits = torch.tensor([[30.0, 0, 0]] * (2000 if device.type == "cuda" else 100), device=device)
    with unusual_settings():
        assert not infernel.sample(logits, seed=1).any()


def outcome(call):
    try:
        call()
    except (TypeError, ValueError) as error:
        return repr(error)


@cases(in_rotation)
def test_a_check_does_not_depend_on_the_call_before(entry, sample, dtype):
    """Each number is replaced with equal ones of other types."""
    arguments = sample.make(Inputs("meta", dtype))
    for name, value in arguments.items():
        if type(value) in (bool, int, float) and abs(value) < 2**53:
            for twin in float(value), complex(value), Fraction(value):
                call = partial(entry.function, **arguments | {name: twin})
                with infernel.use_backend(Idle()):
                    cold = outcome(call)
                with infernel.use_backend(Idle()):
                    entry.function(**arguments)
                    assert outcome(call) == cold, f"{name}={twin!r}"


class Idle:
    """A backend that no call has met yet."""

    def prepare(self, call):
        return NOT_RUN


@every_op
def test_an_output_whose_rows_overlap_is_refused(entry, sample, dtype):
    arguments = sample.make(Inputs("cpu", dtype))
    calls = calls_of(partial(entry.function, **arguments))
    written = {tensor.data_ptr() for call in calls for name, tensor in call.tensors() if name in call.writes}
    for name, tensor in arguments.items():
        if torch.is_tensor(tensor) and tensor.data_ptr() in written and sum(n > 1 for n in tensor.shape) > 1:
            with pytest.raises(ValueError, match=rf"\b{name}\b"):
                entry.function(**arguments | {name: tensor.as_strided(tensor.shape, [1] * tensor.ndim)})


def test_overlap_is_found_exactly():
    chance = torch.Generator().manual_seed(0)
    found = set()
    for _ in range(300):
        shape, strides = (torch.randint(low, high, (3,), generator=chance).tolist() for low, high in ((1, 5), (0, 14)))
        view = torch.arange(200).as_strided(shape, strides)
        assert overlaps_itself(view) == (len(view.unique()) < view.numel()), (shape, strides)
        found.add(overlaps_itself(view))
    assert found == {False, True}


@pytest.mark.parametrize("pre_dispatch", [False, True])
@batches(lambda batch: not any(isinstance(value, list) for value in batch.arguments("meta", 3).values()))
def test_make_fx_on_real_tensors_records_the_op(batch, pre_dispatch):
    traced, replayed, eager = (batch.arguments("cpu", 3, seed) for seed in (0, 1, 1))
    names = [name for name, value in traced.items() if isinstance(value, torch.Tensor | tuple)]

    def call(*tensors):
        return batch.function(**traced | dict(zip(names, tensors, strict=True)))

    graph = make_fx(call, pre_dispatch=pre_dispatch)(*map(traced.get, names))
    result = graph(*map(replayed.get, names))
    assert_identical(tensors_by_name(replayed, result), tensors_by_name(eager, batch.function(**eager)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_jit_trace_records_the_op():
    x, other, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    traced = torch.jit.trace(lambda x, weight: infernel.rms_norm(x, weight), (x, weight))
    assert torch.equal(traced(other, weight), infernel.rms_norm(other, weight))
