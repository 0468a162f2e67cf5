"""Every variant of every op, forced onto the catalogue's samples that it can serve."""

from functools import cache, partial

import pytest
import torch
from catalogue_cases import assert_op_matches, choices_of, in_rotation

from infernel.runtime.backend import kernel_target, override, overriding
from infernel.runtime.call import OPS
from infernel.runtime.target import Feature
from infernel.runtime.variants import Choice, variants_of
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.inputs import Inputs

pytest.importorskip("triton")
from infernel.testing.cross_compile import TARGETS

# The interpreter is slow, so there a variant takes only so many of the samples that would not choose it anyway.
INTERPRETED_SAMPLES = 3
RIVALS = [(op, variant) for op, kind in sorted(OPS.items()) if len(kind.variants) > 1 for variant in variants_of(kind)]

every_rival = pytest.mark.parametrize(("op", "variant"), RIVALS, ids=[f"{op}-{item.name}" for op, item in RIVALS])


def chosen(steps):
    """Each op among them and their own steps, with its variant."""
    choices = [step for step in steps if isinstance(step, Choice) and step.variant]
    return {(item.call.op, item.variant.name) for item in choices}.union(*(chosen(item.steps) for item in choices))


@cache
def samples_on(target):
    """Each sample with its dtype, its call, and the variants that it chooses."""
    found = []
    for entry in CATALOGUE:
        for index, sample in enumerate(entry.samples):
            (dtype,) = in_rotation(index, sample)
            work = partial(entry.function, **sample.make(Inputs("meta", dtype)))
            found.append((entry, sample, dtype, work, chosen(choices_of(work, target))))
    return found


def served_by(op, variant, target):
    """The samples that the variant can serve, each with whether it is their first choice."""
    for entry, sample, dtype, work, usual in samples_on(target):
        if op in dict(usual):
            try:
                with override(op, variant.name):
                    forced = chosen(choices_of(work, target))
            except ValueError as error:
                if "cannot serve" not in str(error):
                    raise
            else:
                if op not in dict(forced):  # A fused op has taken the forced GEMM's launches for its own.
                    continue
                assert (op, variant.name) in forced
                yield entry, sample, dtype, (op, variant.name) in usual


@pytest.mark.parametrize("op", sorted(OPS))
def test_the_last_variant_runs_anywhere(op):
    *_, last = variants = variants_of(OPS[op])
    assert (last.needs, last.batch_invariant) == (Feature.NONE, True)
    assert len({variant.name for variant in variants}) == len(variants)


@every_rival
def test_the_variant_can_serve_a_sample(op, variant):
    assert any(any(served_by(op, variant, TARGETS[arch])) for arch in ("sm_90", *TARGETS))


@every_rival
def test_the_variant_matches_the_float64_reference(op, variant, kernel_device):
    """`test_catalogue.py` runs each sample's first choice."""
    if not (target := kernel_target(kernel_device)).has(variant.needs):
        pytest.skip(f"needs {variant.needs}")
    served = [*served_by(op, variant, target)]
    assert served
    others = [case for *case, is_usual in served if not is_usual]
    for entry, sample, dtype in others if torch.cuda.is_available() else others[:INTERPRETED_SAMPLES]:
        print(entry.name, sample.name)
        assert_op_matches(entry.name, sample.make, dtype, kernel_device, overriding(op, variant.name))
