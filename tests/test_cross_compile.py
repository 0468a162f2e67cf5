"""Every op compiles for every target and fits its shared memory. Run as a script, it does one target."""

import sys
from functools import partial

import pytest
from processes import run_python

ARCHES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
# Benchmarks of this size reach the largest tiles and the Gluon kernels.
LARGE_FLOPS = 5e10


@pytest.mark.cross_compile
@pytest.mark.parametrize("arch", ARCHES)
def test_the_catalogue_compiles(arch):
    run_python(__file__, arch)


def cases_for(entry, arch):
    """Each target takes the samples that depend on the GPU, and its share of the rest."""
    target = ARCHES.index(arch)
    for index, sample in enumerate(entry.samples):
        if sample.every_target or index % len(ARCHES) == target:
            yield sample.name, sample.make, sample.dtypes[(index + target) % len(sample.dtypes)]
    if arch == "sm_90":
        yield from ((item.case, item.make, item.dtype) for item in entry.benchmarks if item.flops >= LARGE_FLOPS)


def compile_catalogue(arch, names):
    from infernel.testing.catalogue import CATALOGUE
    from infernel.testing.cross_compile import TARGETS, compile_for
    from infernel.testing.inputs import Inputs

    gpu = TARGETS[arch]

    def compile_cases(entry, cases):
        compiled = 0
        for name, make, dtype in cases:
            print(entry.name, name, dtype, flush=True)
            for kernel in compile_for(gpu, partial(entry.function, **make(Inputs("meta", dtype)))):
                assert kernel.metadata.shared <= gpu.shared_memory, f"{kernel.metadata.shared} bytes of shared memory"
                compiled += 1
        return compiled

    for entry in [entry for entry in CATALOGUE if not names or {entry.name, entry.family} & set(names)]:
        # A share can be empty, or hold only empty input.
        first = entry.samples[0].name, entry.samples[0].make, entry.samples[0].dtypes[0]
        compiled = compile_cases(entry, cases_for(entry, arch)) or compile_cases(entry, [first])
        assert compiled, f"{entry.name} launched no kernel"


if __name__ == "__main__":
    compile_catalogue(sys.argv[1], sys.argv[2:])
