"""Asking how a call would run, logging it, and forcing another way."""

from functools import partial

import pytest
import torch
from catalogue_cases import H100, launches_of
from processes import run_python

import infernel
from infernel.runtime.backend import TritonBackend, override
from infernel.testing.inputs import Inputs
from infernel.testing.ops.attention import paged_batch
from infernel.testing.ops.mla import mla_batch

pytest.importorskip("triton")
from infernel.testing.cross_compile import TARGETS

META = Inputs("meta", torch.bfloat16)
TREE = META.normal(900, 4) > 0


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
    assert ask(tree_mask=TREE) == ("portable", "it takes no tree_mask")
    with infernel.set_mode(batch_invariant=True):
        found = explained(infernel.mla_attention, **mla_batch(META, [900], heads=128, hostile=False))
    assert (found.variant, found.declined) == ("portable", {"hopper": "it is not batch-invariant"})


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
        ("paged_attention", "hopper", {}, "variant hopper cannot serve this call of paged_attention: .*tree_mask"),
        ("paged_attention", None, {"colour": 1}, "field must be one of .* got 'colour'"),
    ],
)
def test_an_override_that_cannot_hold_raises(op, variant, config, message):
    with pytest.raises(ValueError, match=message), override(op, variant, **config):
        launches_of(partial(infernel.paged_attention, **prefill(tree_mask=TREE)), H100)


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
