"""Asking how a call would run, logging it, and forcing another way."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from batches import batches, tensors_by_name
from catalogue_cases import H100, assert_identical, launches_of
from processes import run_python

import infernel
from infernel.runtime.backend import TritonBackend, override
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.moe_gemms import layer

pytest.importorskip("triton")
from infernel.testing.cross_compile import TARGETS

META = Inputs("meta", torch.bfloat16)


def explained(function, target=H100, **arguments):
    with infernel.use_backend(TritonBackend(target)):
        return infernel.explain(function, **arguments)


def prefill(**options):
    return paged_batch(META, [900], queries=[900], heads=(32, 8), size=128, hostile=False) | options


def test_it_names_the_variant_and_why_the_better_ones_declined():
    def ask(target=H100, **options):
        found = explained(infernel.paged_attention, target, **prefill(**options))
        return found.variant, found.declined.get("hopper")

    assert ask() == ("hopper", None)
    assert ask(TARGETS["sm_80"]) == ("portable", "it needs WGMMA, which sm_80 lacks")
    assert ask(replace(H100, batch_invariant=True)) == ("portable", "it is not batch-invariant")
    variant, reason = ask(window=64)
    assert variant == "portable"
    assert "window" in reason


def test_its_text_has_the_arguments_config_and_launches():
    text = str(explained(infernel.rms_norm, x=META.normal(64, 5).T, weight=META.normal(64)))
    assert text.startswith("rms_norm(x=bfloat16[5, 64] strides [1, 5], weight=bfloat16[64], ")
    assert "max_columns=16384" in text
    assert text.endswith("rms_norm_kernel: grid [1], 2 warps")


def test_a_fused_op_lists_its_steps_and_follows_their_overrides():
    arguments = layer(META, "float", 4096, 2, (4, 1024, 1024))

    def gemms():
        steps = infernel.explain(infernel.fused_moe, **arguments).steps
        assert [step.op for step in steps] == ["sort_by_expert", "pair_matmul", "pair_matmul", "combine_rows"]
        return {step.variant for step in steps[1:3]}

    with infernel.use_backend(TritonBackend(H100)):
        assert gemms() != {"portable"}
        with override("pair_matmul", "portable"):
            assert gemms() == {"portable"}


@batches()
def test_nothing_is_written(batch, device):
    arguments = batch.arguments(device, 3)
    assert infernel.explain(batch.function, **arguments).variant
    assert_identical(tensors_by_name(arguments), tensors_by_name(batch.arguments(device, 3)))


def test_a_cpu_call_an_empty_one_and_a_bad_one():
    x, weight = torch.ones(2, 8), torch.ones(8)
    found = infernel.explain(infernel.rms_norm, x, weight)
    assert (found.variant, found.declined) == ("torch", {"triton": "the tensors are on cpu"})
    assert explained(infernel.rms_norm, x=META.normal(0, 8), weight=META.normal(8)).variant is None
    with pytest.raises(ValueError, match="weight must"):
        infernel.explain(infernel.rms_norm, x, weight[:7])
    with pytest.raises(TypeError, match="function must"):
        infernel.explain("rms_norm", x, weight)


def test_an_override_changes_a_config_until_its_block_ends():
    work = partial(infernel.rms_norm, META.normal(3, 4096), META.normal(4096))
    with override("rms_norm", elements_per_warp=2048):
        assert [launch.num_warps for launch in launches_of(work, H100)] == [2]
    assert [launch.num_warps for launch in launches_of(work, H100)] == [8]


@pytest.mark.parametrize(
    ("op", "variant", "config", "message"),
    [
        ("attention", None, {}, "op must be one of"),
        ("paged_attention", "fast", {}, "variant must be one of hopper, portable"),
        ("paged_attention", "hopper", {}, "variant hopper cannot serve this call of paged_attention: .*window"),
        ("paged_attention", None, {"colour": 1}, "field must be one of .* got 'colour'"),
    ],
)
def test_an_override_that_cannot_hold_raises(op, variant, config, message):
    with pytest.raises(ValueError, match=message), override(op, variant, **config):
        launches_of(partial(infernel.paged_attention, **prefill(window=64)), H100)


LOGGED = """
import logging, sys, torch, infernel
from infernel.testing.cross_compile import TARGETS, pretending

logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")
with pretending(TARGETS["sm_90"]):
    for count in 3, 3, 5, 3:
        infernel.rms_norm(torch.empty(count, 64, device="meta"), torch.empty(64, device="meta"))
"""


def test_the_log_has_each_distinct_call_once_and_each_compile(monkeypatch):
    assert not run_python("-c", LOGGED)
    monkeypatch.setenv("INFERNEL_LOG", "1")
    records = [line.removeprefix("infernel INFO ") for line in run_python("-c", LOGGED).splitlines() if "INFO" in line]
    assert [record.split(",")[0] for record in records] == [
        "compiled rms_norm_kernel",
        "rms_norm(x=float32[3",
        "rms_norm(x=float32[5",
    ]
    assert records[0].endswith(" s")
