"""The kernel's arithmetic and slicing in one process, and its compilation. Run as a script, it compiles."""

from dataclasses import replace
from functools import partial
from itertools import chain, product

import pytest
import torch
from messages import (
    EPS,
    MAX_BYTES,
    ON_GPU,
    ROW_COUNTS,
    SMALL_TILES,
    NormCase,
    compile_kernel,
    message,
    mixed_messages,
)

from infernel.comm.peers import ROW_BYTES, Gpu, Peers, share_of_sms
from infernel.comm.reduce import HEADER_BYTES, MAX_RANKS, AllReduce
from infernel.runtime.backend import override
from infernel.runtime.checks import FLOATS
from infernel.runtime.target import target_for
from infernel.runtime.variants import choose
from infernel.testing.inputs import GUARD, Inputs


def with_norm(case, peers, staging):
    peers.launch(staging, case.x, case.out, True, case.weight, case.residual, EPS, 1.0)


@pytest.fixture
def without_barriers(kernel_device, monkeypatch):
    if ON_GPU:
        pytest.skip("a GPU runs the ranks at once, in test_ranks_as_streams")
    monkeypatch.setattr("infernel.comm.reduce_kernel.peer_barrier", lambda *arguments: True)
    with override("all_reduce", **SMALL_TILES):
        yield


def one_after_another(inputs):
    """Contexts whose buffers are staged already, and no larger than the message. Their guards are checked after."""
    make, size = Inputs("cpu", torch.uint8), inputs[0].nbytes
    workspaces = [make.poisoned(HEADER_BYTES + size) for _ in inputs]
    stagings = [make.poisoned(size).copy_(x.view(torch.uint8)) for x in inputs]
    addresses = [workspace.data_ptr() for workspace in workspaces]
    contexts = [Peers(addresses, rank, torch.empty(ROW_BYTES, dtype=torch.uint8), 1.0) for rank in range(len(inputs))]
    rows = [peers.register([staging.data_ptr() for staging in stagings]) for peers in contexts]
    yield from zip(contexts, rows, strict=True)
    # Only the last rank has seen every share of a two-shot so far. Now the first does.
    yield contexts[0], rows[0]
    for buffer in workspaces + stagings:
        assert_guards_intact(buffer)


def assert_guards_intact(tensor):
    whole, guard = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()), GUARD * tensor.itemsize
    assert torch.cat([whole[:guard], whole[-guard:]]).unique().tolist() == [0xFF]


@pytest.mark.usefixtures("without_barriers")
@pytest.mark.parametrize("size", [1200, 4500], ids=["one-shot", "two-shot"])
@pytest.mark.parametrize("ranks", [1, 2, 4, 5, 6, 8])
def test_sums_in_fp32_and_in_rank_order(ranks, size):
    item = message(ranks, size, FLOATS[(ranks + (size > 2048)) % 3])
    outs = []
    for peers, row in one_after_another(item.inputs):
        outs.append(Inputs("cpu", item.total.dtype).poisoned(len(item.total)))
        peers.launch(row, item.inputs[peers.rank], outs[-1])
    for out in outs[-2:]:
        item.check(out, "interpreted")
        assert_guards_intact(out)


@pytest.mark.usefixtures("without_barriers")
def test_normalises_without_a_residual():
    case = NormCase(7, 0, ROW_COUNTS[1])
    for peers, row in one_after_another(case.message.inputs):
        x = case.message.inputs[peers.rank].view_as(case.x)
        peers.launch(row, x, case.out, True, case.weight, None, EPS, 1.0)
    case.before, case.residual = torch.zeros_like(case.x), case.message.total.view_as(case.x)
    case.check("interpreted")


def norm_call(ranks, rows, width, share):
    table, x = torch.empty(MAX_RANKS + 1, dtype=torch.int64), torch.empty(rows, width, dtype=torch.bfloat16)
    return AllReduce(table, table, x, x, 0, ranks, True, 1.0, x[0], None, EPS, 0.0, share)


@pytest.mark.parametrize("sm_count", [24, 58, 108, 132])
def test_the_programs_of_ranks_on_one_gpu_are_resident_together(sm_count):
    pytest.importorskip("triton")
    for ranks, width in product(range(2, 9), (512, 2048, 4096, 8192)):
        call = norm_call(ranks, 200, width, share_of_sms([Gpu("one", sm_count)] * ranks))
        for each in call, replace(call, weight=None):
            (launch,) = choose(each, target_for("sm_90", sm_count, 2**17)).launches()
            in_an_sm = 65536 // (launch.options["maxnreg"] * 32 * launch.num_warps)
            assert 0 < ranks * launch.grid[0] <= sm_count * in_an_sm


def test_ranks_with_a_gpu_each_keep_all_their_programs():
    pytest.importorskip("triton")
    assert share_of_sms([Gpu("a", 132), Gpu("b", 108), Gpu("a", 132)]) == 66
    call = norm_call(8, 64, 8192, share_of_sms([Gpu(str(rank), 132) for rank in range(8)]))
    assert next(choose(call, target_for("sm_90", 132, 2**17)).launches()).grid == (32,)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rank", 2),
        ("timeout", 0.0),
        ("sm_share", 0),
        ("sources", torch.zeros(2, dtype=torch.int64)),
        ("workspaces", torch.zeros(9, dtype=torch.int32)),
        ("residual", torch.zeros(8, 4, dtype=torch.bfloat16).T),
    ],
)
def test_the_registered_op_names_a_bad_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        torch.ops.infernel.all_reduce(**vars(norm_call(2, 4, 8, None)) | {name: value})


def on_streams(size):
    from infernel.testing.stream_ranks import StreamRanks

    group = StreamRanks(size, MAX_BYTES, timeout=2.0)
    messages = mixed_messages(size, 300)
    outs = [[item.blank() for _ in range(size)] for item in messages]
    # With many rows, each of which fills an SM, one program a row would not be resident.
    cases = [[NormCase(size, index, rows) for index in range(size)] for rows in ROW_COUNTS]
    steps = [
        lambda peers, staging, item=item, out=out: peers.launch(staging, item.inputs[peers.rank], out[peers.rank])
        for item, out in zip(messages, outs, strict=True)
    ]
    for item, step in zip(messages, steps, strict=True):
        if item.total.nbytes % 16:
            group.warm(step)
    for rows in ROW_COUNTS:
        group.warm(partial(with_norm, NormCase(size, 0, rows)))

    def check(what, count):
        group.finish()
        for index, item in enumerate(messages[:count]):
            for peer, out in enumerate(outs[index]):
                item.check(out, f"{what} call {index} on rank {peer}")
                out.fill_(torch.nan)
        torch.cuda.synchronize()

    for step in steps:
        group.run(step)
    for each in cases:
        group.run(lambda peers, staging, each=each: with_norm(each[peers.rank], peers, staging))
    check("eager", len(messages))
    for case in chain(*cases):
        case.check("eager")
    # In a graph nothing separates the calls, which is where a missing barrier would show.
    replay = group.capture(lambda peers, staging: [step(peers, staging) for step in steps[:100]])
    for _ in range(3):
        replay()
    check("replayed", 100)


def two_streams(rank):
    on_streams(2)


def four_streams(rank):
    on_streams(4)


def eight_streams(rank):
    on_streams(8)


@pytest.mark.gpu
def test_ranks_as_streams(tmp_path):
    from ranks import run_checks

    run_checks([(two_streams, 1), (four_streams, 1), (eight_streams, 1)], tmp_path, 90)


@pytest.mark.cross_compile
def test_compiles_for_every_target():
    from processes import run_python

    run_python(__file__, timeout=600)


def compile_for_every_target():
    from infernel.testing.cross_compile import TARGETS, resource_usage

    for index, gpu in enumerate(TARGETS.values()):
        for case, (rows, has_norm) in enumerate([(1, False), (256, False), ((1, 256)[index % 2], True)]):
            ranks, dtype = MAX_RANKS - (index + 2 * case) % 6, FLOATS[(index + case) % 3]
            print(gpu.arch, ranks, rows, dtype, has_norm, flush=True)
            kernel = compile_kernel(gpu, ranks, (rows, 4096), dtype, has_norm)
            assert kernel.metadata.shared <= gpu.shared_memory
            if gpu.vendor == "nvidia" and not has_norm:
                assert not resource_usage(kernel)["STACK"], "it spills registers"
                assert "global.b16" not in kernel.asm["ptx"], "it moves single elements"


if __name__ == "__main__":
    compile_for_every_target()
