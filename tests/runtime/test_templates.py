"""One check and plan serves many token counts, where a missed guard would be a silent wrong answer."""

import gc
import sys
from collections import defaultdict
from functools import partial

import pytest
import torch
from batches import batches, tensors_by_name
from catalogue_cases import H100, assert_identical, calls_of, templates_of

import infernel
from infernel.runtime import call_cache
from infernel.runtime.backend import Prepared
from infernel.runtime.fingerprint import fingerprint
from infernel.runtime.mode import forget_calls
from infernel.runtime.op import CACHES
from infernel.runtime.plan import IN_ORDER
from infernel.runtime.schema import Schema
from infernel.runtime.variants import choose

pytest.importorskip("triton")
from infernel.runtime.template import NumberSlot, Template, map_leaves

COUNTS = [*range(1, 36), 47, 48, 49, 63, 64, 65, 66, 67, 127, 128, 129, *range(130, 400, 9)]


def form_and_numbers(call):
    form = fingerprint(tuple(vars(call).values()), Schema(type(call)).is_integer, numbers := [], [])
    return (call.op, form), numbers


def filled(template, numbers):
    """All that it would launch and allocate, comparably."""

    def fill(value):
        if hasattr(value, "describe"):
            return value.buffer, map_leaves(fill, (value.shape, value.strides))
        return numbers[value.index] if isinstance(value, NumberSlot) else repr(value) if callable(value) else value

    steps = [(step.kernel.fn, map_leaves(fill, (step.grid, step.arguments)), step.options) for step in template.steps]
    return repr(steps), [(numbers[size], dtype) for size, dtype in template.scratch]


@batches()
def test_few_templates_serve_all_counts_as_their_own_plans_would(batch):
    templates = defaultdict(list)
    for count in COUNTS:
        for call in calls_of(partial(batch.function, **batch.arguments("meta", count))):
            form, sizes = form_and_numbers(call)
            own = Template(call, H100)
            assert [launch.grid for launch in choose(call, H100).launches()] == [
                tuple(own.numbers[size.index] if isinstance(size, NumberSlot) else size for size in step.grid)
                for step in own.steps
            ]
            serving = [(item, numbers) for item in templates[form] if (numbers := item.numbers_for(sizes)) is not None]
            for item, numbers in serving:
                assert filled(item, numbers) == filled(own, own.numbers)
            templates[form] += [] if serving else [own]
    assert sum(map(len, templates.values())) <= len(COUNTS) // 2


@batches()
def test_a_template_serves_no_call_that_fails_its_check(batch):
    """Each size of each tensor in turn is off by one, or 0."""
    for call in calls_of(partial(batch.function, **batch.arguments("meta", 21))):
        template = Template(call, H100)
        for name, tensor in vars(call).items():
            for axis in range(tensor.ndim if isinstance(tensor, torch.Tensor) else 0):
                for size in 0, max(tensor.shape[axis] - 1, 0), tensor.shape[axis] + 1:
                    shape = [*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]]
                    changed = torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device="meta")
                    other = type(call)(**vars(call) | {name: changed})
                    if (numbers := template.numbers_for(form_and_numbers(other)[1])) is not None:
                        own = Template(other, H100)
                        assert filled(template, numbers) == filled(own, own.numbers), f"{name}: {shape}"


@pytest.mark.gpu
@batches()
def test_a_count_gets_the_same_bits_whatever_came_before(batch):
    def run(count):
        arguments = batch.arguments("cuda", count)
        return tensors_by_name(arguments, batch.function(**arguments))

    run(5), run(7)
    adapted = run(6)
    forget_calls()
    assert_identical(adapted, run(6))


def test_a_bad_call_after_good_ones_raises_and_writes_nothing(kernel_device):
    x, weight, out = (torch.ones(shape, device=kernel_device) for shape in ((9, 32), 32, (9, 32)))
    for count in 3, 4, 4, 4:
        infernel.rms_norm(x[:count], weight, out=out[:count])
    out.fill_(7)
    for bad, arguments in ("out", (x[:5], weight, out[:4])), ("weight", (x[:4], weight[:31], out[:4])):
        with pytest.raises(ValueError, match=f"^{bad} must"):
            infernel.rms_norm(*arguments[:2], out=arguments[2])
    assert out.eq(7).all()


class PlanOnly:
    """Like the kernels' backend on an H100, but it launches nothing."""

    def __init__(self):
        self.plans = 0

    def prepare(self, call):
        self.plans += 1
        numbers_for, run = Template(call, H100).numbers_for, lambda *_: None
        return Prepared(run, lambda sizes: None if numbers_for(sizes) is None else run)


def test_100_000_token_counts_take_few_plans_and_bounded_memory():
    x, weight, blocks = torch.empty(100_000, 64, device="meta"), torch.empty(64, device="meta"), []
    with infernel.use_backend(backend := PlanOnly()):
        for count in range(1, 100_001):
            infernel.rms_norm(rows := x[:count], weight, out=rows)
            if count % (8 * call_cache.MAX_CALLS) == 0:
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    assert backend.plans <= 4
    assert len(CACHES["rms_norm"].calls) <= call_cache.MAX_CALLS
    assert blocks[-1] - blocks[0] < 1000


def test_ever_new_widths_keep_a_bounded_number_of_templates():
    widths = range(1, call_cache.MAX_TEMPLATES + 50)
    with infernel.use_backend(backend := PlanOnly()):
        for width in widths:
            infernel.rms_norm(torch.empty(2, width, device="meta"), torch.empty(width, device="meta"))
    assert backend.plans == len(widths)
    assert sum(map(len, CACHES["rms_norm"].templates.values())) <= call_cache.MAX_TEMPLATES


@pytest.mark.parametrize(("batch_invariant", "expected"), [(False, [True, True]), (True, [IN_ORDER, IN_ORDER])])
def test_batch_invariant_mode_releases_no_kernel_early(batch_invariant, expected):
    x, weight = torch.empty(2, 4096, 4096, dtype=torch.bfloat16, device="meta")
    with infernel.set_mode(batch_invariant=batch_invariant):
        (template,) = templates_of(partial(infernel.scaled_matmul, x[:3], weight), H100)
    assert [step.arguments[-1] for step in template.steps] == expected
