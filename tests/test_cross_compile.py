"""Every op compiles for every target and fits its shared memory. Run as a script, it does one target."""

import re
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from catalogue_cases import launches_of
from processes import run_python

import infernel
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.inputs import Inputs

ARCHES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
# Benchmarks of this size reach the largest tiles and their Gluon kernels. Serving and drawn ones would only add shapes.
LARGE_FLOPS = 5e10
TENSOR_MEMORY_COLUMNS = 512
# Their ops are not in the catalogue. `comm/test_all_reduce_kernel.py` and `compat/moe_layers.py` compile them.
COMPILED_ELSEWHERE = {
    "infernel.comm.reduce_kernel.all_reduce_kernel",
    "infernel.compat._ops.local_rows_kernel.activation_kernel",
    "infernel.compat._ops.local_rows_kernel.scatter_kernel",
}


@pytest.mark.cross_compile
@pytest.mark.parametrize("arch", ARCHES)
def test_the_catalogue_compiles(arch):
    run_python(__file__, arch)


def test_the_cases_reach_every_kernel():
    """It only plans them. A kernel is known by its name, so one that is launched under another name fails too."""
    triton = pytest.importorskip("triton")
    from infernel.testing.cross_compile import TARGETS

    def name_of(kernel):
        return f"{kernel.fn.__module__}.{kernel.fn.__name__}"

    root = Path(infernel.__file__).parent
    paths = [path for path in root.rglob("*.py") if re.search(r"@(triton|gluon)\.jit", path.read_text())]
    modules = [import_module(".".join(path.relative_to(root.parent).with_suffix("").parts)) for path in paths]
    functions = [item for module in modules for item in vars(module).values()]
    names = {name_of(item) for item in functions if isinstance(item, triton.runtime.KernelInterface)}
    reached = {
        name_of(launch.kernel)
        for arch in ARCHES
        for entry in CATALOGUE
        for _, work in cases_for(entry, arch)
        for launch in launches_of(work, TARGETS[arch])
    }
    assert reached | COMPILED_ELSEWHERE == {name for name in names if name.endswith("_kernel")}


def case_of(name, function, make, dtype):
    return f"{name} {dtype}", partial(function, **make(Inputs("meta", dtype)))


def cases_for(entry, arch):
    """Each target takes the samples that depend on the GPU, and its share of the rest."""
    target = ARCHES.index(arch)
    for index, sample in enumerate(entry.samples):
        if sample.every_target or index % len(ARCHES) == target:
            yield case_of(
                sample.name, entry.function, sample.make, sample.dtypes[(index + target) % len(sample.dtypes)]
            )
    if arch == "sm_90":
        for item in entry.benchmarks:
            if item.flops >= LARGE_FLOPS and not item.case.startswith(("serving:", "drawn:")):
                yield case_of(item.case, item.function or entry.function, item.make, item.dtype)


def unused_barriers(ir):
    """A warp-specialised kernel's mbarriers that no partition takes. Their memory goes to other buffers."""
    if not (taken := re.search(r"ttg\.warp_specialize\((.*?)\)", ir)):
        return set()
    barriers = set(re.findall(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<\d+x1xi64", ir))
    assert barriers
    return barriers - set(taken[1].split(", "))


def compile_catalogue(arch, names):
    from infernel.testing.cross_compile import TARGETS, compile_for

    gpu = TARGETS[arch]

    def compile_cases(entry, cases):
        compiled = 0
        for name, work in cases:
            print(entry.name, name, flush=True)
            for kernel in compile_for(gpu, work):
                assert kernel.metadata.shared <= gpu.shared_memory, f"{kernel.metadata.shared} bytes of shared memory"
                assert (getattr(kernel.metadata, "tmem_size", 0) or 0) <= TENSOR_MEMORY_COLUMNS
                assert not unused_barriers(kernel.asm["ttgir"]), "see make_pipeline"
                compiled += 1
        return compiled

    for entry in [entry for entry in CATALOGUE if not names or {entry.name, entry.family} & set(names)]:
        # A share can be empty, or hold only empty input.
        first = case_of(entry.samples[0].name, entry.function, entry.samples[0].make, entry.samples[0].dtypes[0])
        compiled = compile_cases(entry, cases_for(entry, arch)) or compile_cases(entry, [first])
        assert compiled, f"{entry.name} launched no kernel"


if __name__ == "__main__":
    compile_catalogue(sys.argv[1], sys.argv[2:])
