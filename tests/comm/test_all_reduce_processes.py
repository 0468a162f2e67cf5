"""The kernels between real processes: over CUDA IPC on a GPU, and interpreted over shared files without one."""

import math
import sys
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from host_memory import FileDriver, RecordedCalls
from messages import (
    DEVICE,
    EPS,
    MAX_BYTES,
    ON_GPU,
    RAGGED_SIZES,
    ROW_COUNTS,
    SHRINK,
    SMALL_TILES,
    WIDTH,
    NormCase,
    compile_kernel,
    message,
    mixed_messages,
)
from ranks import run_checks

from infernel import warm_up
from infernel.comm import ipc, peers
from infernel.comm.communicator import Communicator
from infernel.comm.peers import CommunicationError
from infernel.compat.sgl_kernel import allreduce as sgl
from infernel.compat.sgl_kernel._ops import RAW
from infernel.runtime.backend import override
from infernel.runtime.checks import FLOATS
from infernel.runtime.target import describe_gpu

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

WORLD_SIZES = [2, 4, 8] if ON_GPU else [3]
BACK_TO_BACK_CALLS = 300 if ON_GPU else 12
TIMEOUT, SHORT_TIMEOUT = (10.0, 0.3) if ON_GPU else (60.0, 0.05)
SHARED = []


def on_kernels(check):
    @wraps(check)
    def run(rank):
        with ExitStack() as stack:
            stack.enter_context(patch.object(sgl, "TIMEOUT", TIMEOUT))
            if not ON_GPU:
                from infernel.testing.interpreter import repair_interpreter

                repair_interpreter()
                stack.enter_context(patch.dict(ipc.DRIVERS, cpu=partial(FileDriver, rank.folder)))
                stack.enter_context(override("all_reduce", **SMALL_TILES))
            check(rank)

    return run


def captured(work):
    graph = torch.cuda.CUDAGraph() if ON_GPU else RecordedCalls()
    with torch.cuda.graph(graph) if ON_GPU else graph.capture():
        work()
    return graph


def shareable(like):
    """Somewhere inside an allocation, as PyTorch places a tensor. It is kept, since peers may have it mapped."""
    SHARED.append(
        torch.empty_like(like) if ON_GPU else sgl.allocate_meta_buffer(like.nbytes + 48)[48:].view(like.dtype)
    )
    return SHARED[-1]


@contextmanager
def communicator_of(rank, timeout=TIMEOUT):
    with Communicator(rank.group, max_bytes=MAX_BYTES, timeout=timeout) as communicator:
        assert communicator.max_bytes == MAX_BYTES, "the ranks could not share memory"
        yield communicator


class Engine:
    """Sets up as SGLang does, in the CUDA or the ROCm form."""

    def __init__(self, rank, rocm=False):
        self.rank, self.rocm, self.mappings = rank, rocm, ipc.Mappings(DEVICE)
        self.meta = sgl.allocate_meta_buffer(sgl.meta_size() + MAX_BYTES)
        self.staging = sgl.allocate_meta_buffer(MAX_BYTES)
        metas, stagings = (
            rank.gather(bytes(sgl.get_meta_buffer_ipc_handle(buffer).tolist())) for buffer in (self.meta, self.staging)
        )
        table, offsets = torch.full((4096,), 0xFF, dtype=torch.uint8, device=DEVICE), [0] * rank.size
        if rocm:
            self.fa = sgl._rocm_init_custom_ar(self.meta, table, metas, offsets, rank.rank, True)
            sgl._rocm_register_buffer(self.fa, self.staging, stagings, offsets)
        else:
            self.fa = RAW.ops.init_custom_ar(self._addresses(self.meta, metas), table, rank.rank, False)
            RAW.ops.register_buffer(self.fa, self._addresses(self.staging, stagings))
        rank.gather(None)

    def _addresses(self, own, handles):
        return self.mappings.addresses(own.data_ptr(), self.rank.rank, [(handle, 0) for handle in handles])

    def staged(self, x, out):
        if self.rocm:
            return sgl.all_reduce_unreg(self.fa, x, self.staging, out)
        sgl.all_reduce(self.fa, x, out, self.staging.data_ptr(), MAX_BYTES)

    def unstaged(self, x, out):
        if self.rocm:
            return sgl.all_reduce_reg(self.fa, x, out)
        RAW.ops.all_reduce(self.fa, x, out, 0, 0)

    def register_graphs(self):
        if self.rocm:
            handles, offsets = sgl._rocm_get_graph_buffer_ipc_meta(self.fa)
            gathered = self.rank.gather((bytes(handles.tolist()), offsets))
            return sgl.register_graph_buffers(self.fa, *map(list, zip(*gathered, strict=True)))
        handles, offsets = RAW.ops.get_graph_buffer_ipc_meta(self.fa)
        assert len(handles) == 64 * len(offsets)
        gathered = self.rank.gather(([(byte + 128) % 256 - 128 for byte in handles], offsets))
        RAW.ops.register_graph_buffers(self.fa, *map(list, zip(*gathered, strict=True)))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        sgl.dispose(self.fa)
        self.mappings.close()
        self.rank.gather(None)


def compile_a_share(rank):
    """Each process puts some of the kernels into Triton's cache, from which the others then load them."""
    kinds = [((1, length), dtype, False) for length in (8, 2**20) for dtype in FLOATS]
    kinds += [((1, size // 2), torch.bfloat16, False) for size in RAGGED_SIZES]
    kinds += [((rows, WIDTH), torch.bfloat16, True) for rows in ROW_COUNTS]
    for size, kind in [(size, kind) for size in WORLD_SIZES for kind in kinds][rank.rank :: rank.size]:
        compile_kernel(describe_gpu(DEVICE), size, *kind)


@on_kernels
def back_to_back_calls(rank):
    messages = mixed_messages(rank.size, BACK_TO_BACK_CALLS)
    outs = [item.blank() for item in messages]
    with communicator_of(rank) as communicator, Engine(rank) as engine:

        def from_registered_memory(x, out):
            engine.unstaged(engine.staging[: x.nbytes].view(x.dtype).copy_(x), out)

        ways = {
            "native": lambda x, out: communicator.all_reduce(x, out=out),
            "native, in place": lambda x, out: communicator.all_reduce(out.copy_(x), out=out),
            "staged": engine.staged,
            "registered": from_registered_memory,
            "staged, in place": lambda x, out: engine.staged(out.copy_(x), out),
        }
        names = [list(ways)[index % len(ways)] for index in range(len(messages))]
        for name, item, out in zip(names, messages, outs, strict=True):
            ways[name](item.inputs[rank.rank], out)
    for index, (name, item, out) in enumerate(zip(names, messages, outs, strict=True)):
        item.check(out, f"call {index}, {name}")


def replay_twice(rank, reduce, after_capture=lambda: None, count=5):
    """Captures calls of mixed sizes, then replays them on two sets of values."""
    rounds = [mixed_messages(rank.size, count, seed) for seed in (1, 50)]
    inputs = [shareable(item.total) for item in rounds[0]]
    outs = [item.blank() for item in rounds[0]]
    graph = captured(lambda: [reduce(x, out) for x, out in zip(inputs, outs, strict=True)])
    after_capture()
    results = []
    for messages in rounds:
        for x, item in zip(inputs, messages, strict=True):
            x.copy_(item.inputs[rank.rank])
        graph.replay()
        results += [(item, out.clone()) for item, out in zip(messages, outs, strict=True)]
    for index, (item, out) in enumerate(results):
        item.check(out, f"call {index % count} of replay {index // count}")


@on_kernels
def native_graph(rank):
    with communicator_of(rank) as communicator:
        replay_twice(rank, lambda x, out: communicator.all_reduce(x, out=out), count=3)


@on_kernels
def with_a_norm(rank):
    cases = [NormCase(rank.size, rank.rank, rows) for rows in ROW_COUNTS * 2]
    with communicator_of(rank) as communicator:

        def run(chosen):
            for case in chosen:
                communicator.all_reduce_rms_norm(
                    case.x, case.weight, EPS, residual=case.residual, weight_offset=1.0, out=case.out
                )

        run(cases[:2])
        graph = captured(partial(run, cases[2:]))
        graph.replay()
    for index, case in enumerate(cases):
        case.check("eager" if index < 2 else "in a graph")
    for outs in zip(*rank.gather([case.out.cpu() for case in cases]), strict=True):
        assert all(torch.equal(out, outs[0]) for out in outs), "the ranks' bits differ"


@on_kernels
def large_messages_go_to_the_group(rank):
    x = torch.full((3, 500), rank.rank + 1.0, device=DEVICE)
    with Communicator(rank.group, max_bytes=4096, timeout=TIMEOUT) as communicator:
        with patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as group_call:
            small, large = communicator.all_reduce(x[:2]), communicator.all_reduce(x.T)
        assert group_call.call_count == 1
    assert small.unique().tolist() == large.unique().tolist() == [rank.size * (rank.size + 1) / 2]


@on_kernels
def cuda_form_graphs(rank):
    with Engine(rank) as engine:
        engine.register_graphs()
        replay_twice(rank, engine.unstaged, engine.register_graphs)
        # A second round, with a registration between its capture and its own.
        spare = [engine.meta.data_ptr()] * rank.size
        replay_twice(
            rank, engine.unstaged, lambda: (sgl.register_buffer(engine.fa, spare), engine.register_graphs()), 1
        )


@on_kernels
def rocm_form(rank):
    item = message(rank.size, 2**20 // SHRINK, torch.float16)
    out = item.blank()
    with Engine(rank, rocm=True) as engine:
        engine.staged(item.inputs[rank.rank], out)
        replay_twice(rank, engine.unstaged, engine.register_graphs, count=2)
        with pytest.raises(ValueError, match="start of its allocation"):
            sgl.get_meta_buffer_ipc_handle(engine.staging[16:])
    item.check(out, "all_reduce_unreg")


@on_kernels
def mscclpp_form(rank):
    scratch = shareable(torch.empty(MAX_BYTES // 2 + 8192, dtype=torch.float16, device=DEVICE)).fill_(torch.nan)
    contexts = []
    for selection, nodes in (1, [0] * rank.size), (2, [index % 2 for index in range(rank.size)]):
        unique_id = rank.gather(sgl.mscclpp_generate_unique_id())[0]
        where = rank.size // selection, nodes, [0] * rank.size
        # Groups made without all processes are named by how many each has, which only the whole world has equal.
        if selection == 1 or rank.size == torch.distributed.get_world_size():
            contexts.append(
                sgl.mscclpp_init_context(unique_id, rank.rank, rank.size, scratch, scratch, *where, selection)
            )
    for context in contexts:
        x = torch.arange(1000.0, device=DEVICE)
        out = torch.empty_like(x)
        sgl.mscclpp_allreduce(context, x + rank.rank, out, 512, 21)
        assert torch.equal(out, rank.size * x + sum(range(rank.size))), f"context {contexts.index(context)} is wrong"
    replay_twice(rank, lambda x, out: RAW.ops.mscclpp_allreduce(contexts[0], x, out, 256, 42), count=3)
    with pytest.raises(ValueError, match="inp must fit"):
        sgl.mscclpp_allreduce(contexts[0], scratch, torch.empty_like(scratch), 512, 21)
    rank.gather(None)


@on_kernels
def a_rank_that_comes_too_late(rank):
    item = message(rank.size, 2**20 // SHRINK)
    outs = [item.blank().zero_() for _ in range(100 if ON_GPU else 3)]
    is_late = rank.rank == rank.size - 1
    with ExitStack() as stack:
        stack.enter_context(pytest.raises(CommunicationError))
        communicator = stack.enter_context(communicator_of(rank, SHORT_TIMEOUT))
        # If each of these waited anew, they would outlast the test.
        graph = captured(lambda: [communicator.all_reduce(item.inputs[rank.rank], out=out) for out in outs])
        if is_late:
            rank.gather(None)
        graph.replay()
        assert torch.stack(outs).isnan().all(), "an output is not all NaN"
        if not is_late:
            rank.gather(None)
        rank.gather(None)
        with pytest.raises(CommunicationError, match=f"did not arrive within {SHORT_TIMEOUT} s"):
            communicator.all_reduce(outs[0])


@on_kernels
def ranks_that_disagree_on_the_size(rank):
    x = torch.ones(16 if rank.rank else 8, device=DEVICE)
    out = torch.zeros_like(x)
    with patch.object(sgl, "TIMEOUT", SHORT_TIMEOUT), Engine(rank) as engine:
        engine.staged(x, out)
        assert out.isnan().all()
        with pytest.raises(CommunicationError, match="another size"):
            engine.staged(x, out)


@on_kernels
def a_replay_before_registration(rank):
    x, out = torch.ones(2, 64, device=DEVICE)
    with Engine(rank) as engine:
        graph = captured(partial(engine.unstaged, x, out))
        graph.replay()
        assert out.isnan().all()
        with pytest.raises(CommunicationError, match="before the graph's buffers were registered"):
            engine.staged(x, out)


@on_kernels
def a_rank_that_cannot_map_memory(rank):
    def refuse(*arguments):
        raise ipc.SharingError("no peer access")

    with ExitStack() as stack:
        if rank.rank == 1:
            stack.enter_context(patch.object(ipc.Mappings, "addresses", refuse))
        with pytest.warns(UserWarning, match="rank 1: no peer access"):
            communicator = Communicator(rank.group)
    assert communicator.max_bytes == 0
    assert communicator.all_reduce(torch.ones(5, device=DEVICE)).tolist() == [rank.size] * 5


def assert_sums(communicator):
    assert communicator.all_reduce(torch.ones(8, device=DEVICE)).tolist() == [communicator.world_size] * 8


@contextmanager
def mappings_that_lead_elsewhere(rank):
    """Rank 1's driver reports success, and its peers see nothing that it writes."""
    elsewhere = torch.zeros(2**16, dtype=torch.uint8, device=DEVICE)
    with ExitStack() as stack:
        stack.enter_context(patch.object(peers, "PROBE_TIMEOUT", SHORT_TIMEOUT))
        if rank.rank == 1:
            stack.enter_context(
                patch.object(ipc.Mappings, "addresses", lambda _, own, *rest: [elsewhere.data_ptr(), own])
            )
        stack.enter_context(pytest.warns(UserWarning, match="rank 0: a test sum .* did not end"))
        yield


@on_kernels
def mappings_that_do_not_work(rank):
    with mappings_that_lead_elsewhere(rank):
        communicator = Communicator(rank.group, max_bytes=4096)
    assert communicator.max_bytes == 0
    assert_sums(communicator)

    scratch = shareable(torch.empty(2**14, dtype=torch.uint8, device=DEVICE))
    unique_id = rank.gather(sgl.mscclpp_generate_unique_id())[0]
    # Only the whole world can make a group of its own here: see `mscclpp_form`.
    with mappings_that_lead_elsewhere(rank), patch("torch.distributed.new_group", lambda *_, **__: rank.group):
        context = sgl.mscclpp_init_context(unique_id, rank.rank, 2, scratch, scratch, 2, [0, 0], [0, 0], 1)
    x, out = torch.ones(2, 8, device=DEVICE)
    sgl.mscclpp_allreduce(context, x, out, 512, 21)
    assert out.tolist() == [2] * 8


@on_kernels
def a_rank_that_reads_other_data(rank):
    """The signals arrive, so only the sum's value shows it."""
    register, elsewhere = peers.Peers.register, torch.zeros(4096, dtype=torch.uint8, device=DEVICE)

    def misplace(self, addresses):
        return register(self, [elsewhere.data_ptr(), addresses[1]] if self.rank else addresses)

    with patch.object(peers.Peers, "register", misplace), pytest.warns(UserWarning, match="rank 1: .* came out wrong"):
        communicator = Communicator(rank.group, max_bytes=4096)
    assert communicator.max_bytes == 0
    assert_sums(communicator)


@on_kernels
def without_limits(rank):
    for max_bytes in sys.maxsize, math.inf:
        with pytest.warns(UserWarning, match="(?i)out.of.memory|cuMemAlloc"):
            assert_sums(Communicator(rank.group, max_bytes=max_bytes))
    with communicator_of(rank, math.inf) as communicator:
        assert_sums(communicator)


@on_kernels
def made_in_a_warm_up_under_pytorchs_settings(rank):
    made = []
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode(), torch.device("meta"):
            warm_up(lambda: made.append(Communicator(rank.group, max_bytes=32, timeout=TIMEOUT)))
    finally:
        torch.set_default_dtype(torch.float32)
    with made[0] as communicator:
        assert communicator.max_bytes == 32
        assert_sums(communicator)


@on_kernels
def ranks_on_two_nodes(rank):
    with patch("infernel.comm.communicator.node_name", lambda: str(rank.rank % 2)):
        communicator = Communicator(rank.group)
    assert communicator.max_bytes == 0
    assert communicator.all_reduce(torch.ones(5, device=DEVICE)).tolist() == [rank.size] * 5


@on_kernels
def traced_as_one_graph(rank):
    item = message(rank.size, 8192 // SHRINK)
    with communicator_of(rank) as communicator, Engine(rank) as engine:
        staging = engine.staging.data_ptr()

        def both(x, out):
            sgl.all_reduce(engine.fa, x, out, staging, MAX_BYTES)
            return communicator.all_reduce(x)

        out = item.blank()
        result = torch.compile(both, fullgraph=True, backend="aot_eager")(item.inputs[rank.rank].clone(), out)
    item.check(result, "native")
    item.check(out, "staged")


@on_kernels
def expandable_segments(rank):
    """It changes the allocator for good, so it comes last."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.empty_cache()
    item = message(rank.size, 8192)
    x, native, unshared = item.inputs[rank.rank], item.blank(), item.blank()
    with communicator_of(rank) as communicator, Engine(rank) as engine:
        graph = captured(lambda: communicator.all_reduce(x.clone(), out=native))
        graph.replay()
        graph = captured(lambda: engine.unstaged(x.clone(), unshared))
        with pytest.raises(ipc.SharingError, match="expandable segments"):
            engine.register_graphs()
    item.check(native, "native")


def test_ranks_as_processes(tmp_path):
    """One test, since starting the processes takes most of its time. It reports every check that fails."""
    sums = [back_to_back_calls, native_graph, with_a_norm, cuda_form_graphs, rocm_form, mscclpp_form]
    on_two = [ranks_that_disagree_on_the_size, a_replay_before_registration, large_messages_go_to_the_group]
    on_two += [a_rank_that_cannot_map_memory, ranks_on_two_nodes, mappings_that_do_not_work]
    on_two += [a_rank_that_reads_other_data, without_limits, made_in_a_warm_up_under_pytorchs_settings]
    checks = [(check, size) for size in WORLD_SIZES for check in [*sums, a_rank_that_comes_too_late]]
    checks += [(check, 2) for check in on_two]
    if ON_GPU:
        checks = [(compile_a_share, max(WORLD_SIZES)), *checks, (expandable_segments, 2)]
    else:
        checks.append((traced_as_one_graph, 2))
    run_checks(checks, tmp_path, 90 if ON_GPU else 240)
