"""Hopper's GEMMs whose PTX is edited: multicast, fused parts and a pair's split-K."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from catalogue_cases import H100, assert_entry_matches, choices_of, launches_of
from operands import dense_gemm
from processes import run_python

from infernel import explain, scaled_matmul, use_backend
from infernel.runtime.backend import kernel_target, overriding, planning_for
from infernel.runtime.call import tensors_in
from infernel.testing.catalogue import find_entry
from infernel.testing.inputs import Inputs
from infernel.testing.ops import gemm

pytest.importorskip("triton")
import triton

from infernel.gemm.heuristics import Problem, WeightKind
from infernel.gemm.sm90_cost import make_tiling
from infernel.integrations.vllm.rehearsal import size_classes
from infernel.runtime import ptx_edits
from infernel.runtime.launcher import Launcher
from infernel.runtime.template import Template

# Odd numbers of most tiles along both sides, in several waves.
RAGGED = 1100, 4424, 1456
# Fewer steps than stages, and a pair with one tile between them.
TINY = 40, 56, 272
NARROW = 1024, 1280, 8192


FORMATS = {
    "bf16": dense_gemm,
    "fp8": partial(gemm.scaled_gemm, bias=True),
    "int8": partial(gemm.scaled_gemm, dtype=torch.int8),
    "blocks": partial(gemm.block_scaled_gemm, bias=True),
}


def case(kind, shape, tile, split_k=1, **edits):
    op = "block_scaled_matmul" if kind == "blocks" else "scaled_matmul"
    weight = WeightKind.BLOCK_SCALED if kind == "blocks" else WeightKind.DENSE
    problem = Problem(batch=1, m=1, n=1, k=1, kind=weight, k_major=True, x_bits=8, weight_bits=8, mma_bits=8)
    options = vars(make_tiling(tile, split_k, problem, H100, **edits))
    name = f"{kind}, {shape}, {tile}, {split_k} splits, {' and '.join(edits)}"
    backend = overriding(op, "hopper_tiled", **options)
    return name, (find_entry(op), partial(FORMATS[kind], shape=shape), backend, options)


CASES = dict(
    [
        case("bf16", RAGGED, (128, 128, False), multicasts_weight=True),
        case("int8", TINY, (96, 128, True), 3, multicasts_weight=True, fuses_parts=True),
        case("blocks", RAGGED, (64, 96, False), multicasts_weight=True),
        case("fp8", RAGGED, (128, 192, False), fuses_parts=True),
        case("bf16", RAGGED, (128, 160, False), 2, reduces_in_pair=True, fuses_parts=True),
        case("int8", TINY, (192, 64, False), 2, reduces_in_pair=True),
        case("fp8", RAGGED, (144, 128, True), 2, reduces_in_pair=True, fuses_parts=True),
        case("blocks", RAGGED, (64, 96, False), 2, reduces_in_pair=True),
    ]
)
every_case = pytest.mark.parametrize(("entry", "make", "backend", "options"), CASES.values(), ids=CASES)


def work_of(entry, make):
    return partial(entry.function, **make(Inputs("meta", torch.bfloat16)))


def dense_work(shape):
    return partial(scaled_matmul, **dense_gemm(Inputs("meta", torch.bfloat16), shape))


def is_paired(options):
    return options["multicasts_weight"] or options["reduces_in_pair"]


@every_case
def test_plans_whole_pairs_and_no_needless_reduction(entry, make, backend, options):
    with use_backend(backend):
        launch, *reduction = launches_of(work_of(entry, make), H100)
    assert launch.arguments["EDITS_PTX"]
    assert not is_paired(options) or launch.grid[0] % 2 == 0
    assert not options["multicasts_weight"] or launch.grid[0] <= H100.sm_count
    assert len(reduction) == (options["split_k"] > 1 and not options["reduces_in_pair"])


@pytest.mark.gpu
@every_case
def test_matches_the_float64_reference(entry, make, backend, options, hopper):
    assert_entry_matches(entry, make, torch.bfloat16, "cuda", backend)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduces_in_pair": True, "split_k": 2, "multicasts_weight": True}, "exclude each other"),
        ({"reduces_in_pair": True, "split_k": 2, "num_stages": 1}, "more than 1 stages"),
    ],
)
def test_refuses_a_tiling_that_would_hang_or_overrun(options, message):
    work = dense_work(RAGGED)
    with use_backend(overriding("scaled_matmul", "hopper_tiled", **options)), pytest.raises(ValueError, match=message):
        launches_of(work, H100)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(triton, "__version__", "3.10.0"), (triton.knobs.compilation, "store_binary_only", True)],
)
def test_edits_only_ptx_that_is_known_and_kept(monkeypatch, owner, name, value):
    def observe():
        with use_backend(planning_for(H100)):
            explanation = repr(explain(work))
        return launches_of(work, H100)[0].arguments["EDITS_PTX"], "without EDITABLE_PTX" in explanation

    work = dense_work(NARROW)
    assert observe() == (True, False)
    monkeypatch.setattr(owner, name, value)
    assert observe() == (False, True)
    forced = overriding("scaled_matmul", "hopper_tiled", multicasts_weight=True)
    with use_backend(forced), pytest.raises(ValueError, match="need EDITABLE_PTX"):
        launches_of(work, H100)


@pytest.mark.parametrize("largest", [1500, 4096])
@pytest.mark.parametrize("matrix", [(1280, 8192), (3584, 7168), (2304, 3584), (2432, 2560)])
def test_a_warm_up_meets_every_choice(matrix, largest):
    def configs(counts):
        return {choices_of(dense_work((m, *matrix)), H100)[0].config for m in counts}

    assert configs(range(33, largest, 31)) <= configs(size_classes(largest))


LOAD = "@%p1 cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%r1], [%rd1, {%r2, %r3}], [%r4];"
ARRIVAL = "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"


@pytest.mark.parametrize(
    "lines",
    [
        [ptx_edits.PAIRS],
        [ptx_edits.MULTICAST, "$L__BB0_1:", LOAD],
        [ptx_edits.MULTICAST, ptx_edits.MULTICAST, LOAD],
        [ptx_edits.MULTICAST, LOAD.replace("2d", "3d"), LOAD],
        [ptx_edits.MIRROR, ARRIVAL, ARRIVAL.replace("];", "], 2;")],
        [LOAD, "$L__BB0_1:", f"mov.u32 %r9, 0; {ptx_edits.ADDRESS}"],
        [f"{ptx_edits.NARROW}80", "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%r1,%r2}, %rd1, %rd2;"],
    ],
)
def test_ptx_of_an_unknown_form_raises(lines):
    with pytest.raises(RuntimeError, match="cannot edit"):
        ptx_edits.edited_ptx("\n".join(lines))


@pytest.mark.cross_compile
def test_the_cases_compile():
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    run_python("-c", f"import sys; sys.path += {folders}; import {Path(__file__).stem} as tests; tests.compile_cases()")


def check_ptx(kernel, options):
    ptx = kernel.asm["ptx"]
    assert kernel.kernel != Path(kernel.metadata_group[f"{kernel.name}.cubin"]).read_bytes()
    assert kernel.metadata.shared <= H100.shared_memory
    assert (".reqnctapercluster 2" in ptx) == is_paired(options)
    assert (".multicast::cluster" in ptx) == options["multicasts_weight"]
    assert ("ld.shared::cluster" in ptx) == options["reduces_in_pair"]
    if options["multicasts_weight"]:
        assert 2 * ptx.count("mbarrier.arrive.shared::cluster") == ptx.count("mbarrier.arrive.shared") > 0
    if is_paired(options):
        # The second program's addresses have its rank in their high bits, which a WGMMA's descriptor must not get.
        assert re.search(r"bfe\.u32\s+%r\d+, %r\d+, 4, 1[45];", ptx)
    if options["fuses_parts"]:
        width = options["block_m" if options["swap_ab"] else "block_n"]
        assert set(re.findall(r"wgmma\.mma_async\S*m64n(\d+)", ptx)) == {str(width)}


def compile_cases():
    from infernel.testing.cross_compile import compile_for, pretending

    # Triton's own launch compiles this one, as it would after a change to one of its settings.
    entry, make, backend, options = next(iter(CASES.values()))
    with use_backend(backend), pretending(H100):
        call = choices_of(work_of(entry, make), H100)[0].call
        launcher = Launcher(template := Template(call, kernel_target(call.device())), call.device())
        (step,) = launcher.bind(template.numbers, tensors_in(vars(call).values()))
        # The second time it comes from the cache on disk.
        for _ in range(2):
            step.kernel.device_caches.clear()
            check_ptx(step.kernel.run(*step.arguments, grid=step.grid, warmup=True, **step.options), options)
    for name, (entry, make, backend, options) in CASES.items():
        print(name, flush=True)
        with use_backend(backend):
            check_ptx(compile_for(H100, work_of(entry, make))[0], options)
