import json
import os
import signal
import sys
import time
from contextlib import closing
from functools import partial

import pytest
import torch
from tables import benchmark_tables, family_table
from typer.testing import CliRunner

from infernel import route_tokens, sort_by_expert
from infernel.cli import app
from infernel.testing import jobs
from infernel.testing.agreement import Disagreement, close, row_difference
from infernel.testing.benchmark import Trial, agreeing_peers
from infernel.testing.benchmarks.attention import causal_pairs, paged_benchmark
from infernel.testing.benchmarks.sampling import IN_SUPPORT
from infernel.testing.catalogue import CATALOGUE, find_entry
from infernel.testing.inputs import Inputs
from infernel.testing.results import Row, merge_runs
from infernel.testing.timing import Ceilings
from infernel.testing.worker import Worker

CPU = torch.device("cpu")


def infernel(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"TRITON_INTERPRET": None, "COLUMNS": "160"})


def benchmark_of(op, case):
    return next(item for item in find_entry(op).benchmarks if item.case == case)


def test_bench_writes_the_rows_that_match(tmp_path):
    result = infernel("bench", "activation", "--case", "activation: silu, 16 ", "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert torch.__version__.startswith(results["versions"]["torch"])
    (row,) = results["rows"]
    # While other tests share the GPU its ceilings come out low, and a time may fall under its floor.
    assert result.exit_code == ("under the floor" in row.get("error", ""))
    assert row.keys() >= {"family", "op", "case", "us", "floor_us", "torch_us", "peer", "peer_us", "peers"}
    assert row["case"] == "silu, 16 x 14336"
    assert row["case"] in result.stdout


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("nrom", "matches no row")])
def test_a_bad_filter_is_refused(pattern, message):
    result = infernel("bench", "--case", pattern)
    assert result.exit_code
    assert message in result.stderr


def test_rows_in_error_are_written_and_fail_the_command(tmp_path, monkeypatch):
    def run_job(job, *_):
        if job.case.startswith("gelu,"):
            return Row(job.family, job.op, job.case, error="it crashed")
        row = Row(job.family, job.op, job.case, 5.0, 4.0, peers={"quick": 3.0 if "silu" in job.case else 4.0})
        row.hold_to_floor()
        return row

    monkeypatch.setattr(sys.modules["infernel.cli.bench"], "run_job", run_job)
    monkeypatch.setattr(sys.modules["infernel.cli.bench"], "measure_ceilings", lambda device: Ceilings(1, 1, 1))
    result = infernel("bench", "activation", "--case", " 16 x", "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert result.exit_code == 1
    assert "quick took 3.0 us, under the floor of 4.0" in result.stderr
    assert "it crashed" in result.stderr
    assert ["error" in row for row in results["rows"]] == [True, False]
    assert [row["case"] for row in results["failed_rows"]] == ["gelu, 16 x 14336"]


def test_only_peers_that_agree_go_on_to_be_timed():
    def norm(x, weight, residual, out, wrong_row=False):
        def run():
            out.copy_(torch.nn.functional.rms_norm(residual.add_(x).float(), [4096], weight.float(), 1e-6))
            if wrong_row:
                out[11] = out[10]

        return run

    peers = {
        "wrong": partial(norm, wrong_row=True),
        "idle": lambda **_: lambda: None,
        "broken": lambda **_: 1 / 0,
        "absent": lambda **_: __import__("no_such_peer"),
        "right": norm,
    }
    row, benchmark = Row("norm", "rms_norm", ""), benchmark_of("rms_norm", "residual, 16 x 4096")
    assert list(agreeing_peers(find_entry("rms_norm"), benchmark, peers, Trial(CPU, None, row))) == ["right"]
    assert list(row.failed_peers) == ["wrong", "idle", "broken"]
    assert list(row.absent_peers) == ["absent"]
    assert "out differs by" in row.failed_peers["wrong"]


def test_a_small_row_cannot_hide_among_large_ones():
    ours = torch.tensor([[1e4, -torch.inf, 1.0], [1e-3, 2e-3, torch.nan]])
    assert row_difference(ours, ours + torch.tensor([[1.0], [0]])) == pytest.approx(1e-4)
    assert row_difference(ours, ours * torch.tensor([[1], [0.5]])) == 0.5
    assert row_difference(ours, ours.nan_to_num(0, neginf=-torch.inf)) == torch.inf
    with pytest.raises(Disagreement):
        close("out").check({"out": ours}, {"out": torch.full_like(ours, torch.nan)})


@pytest.mark.parametrize(
    ("filters", "last"),
    [
        ({"top_k": 3}, 2),
        ({"top_p": 0.75}, 2),
        ({"top_k": 3, "top_p": 0.75}, 1),
        ({"top_k": 3, "top_p": 0.75, "joint": True}, 2),
        ({"min_p": 0.6}, 1),
    ],
)
def test_a_draw_must_pass_the_filters(filters, last):
    def draw(token):
        return {"probs": torch.tensor([[0.4, 0.3, 0.2, 0.1]]), "out": torch.tensor([token]), **filters}

    assert IN_SUPPORT.check(draw(0), draw(last)) == 0
    for sides in (draw(0), draw(last + 1)), (draw(last + 1), draw(0)):
        with pytest.raises(Disagreement):
            IN_SUPPORT.check(*sides)


def test_routes_may_differ_in_order_alone():
    benchmark = benchmark_of("route_tokens", "moe_fused_gate, 16 x 256 experts")
    ours = benchmark.make(Inputs(CPU, benchmark.dtype))
    route_tokens(**ours)
    theirs = ours | {name: ours[name].flip(1) for name in ("weights", "ids")}
    assert benchmark.agreement.check(ours, theirs) == 0
    theirs["ids"][5, 0] += 1
    for wrong in theirs, ours | {"weights": theirs["weights"]}:
        with pytest.raises(Disagreement):
            benchmark.agreement.check(ours, wrong)


def test_sorts_may_differ_within_an_expert_alone():
    benchmark = benchmark_of("sort_by_expert", "moe_align_block_size, 16 x 256 experts")
    arguments = benchmark.make(Inputs(CPU, benchmark.dtype))
    order = sort_by_expert(**arguments)
    blocks = order.pairs.where(order.pairs >= 0, 128)[: order.offsets[-1]].view(-1, 64)

    def check(pairs):
        theirs = {"returned": (pairs.flatten(), order.block_experts, order.offsets[-1:])}
        return benchmark.agreement.check(arguments | {"returned": order}, theirs)

    assert check(blocks.flip(1)) == 0
    with pytest.raises(Disagreement):
        check(blocks.flip(0))


def crashing_row(trial):
    for name, call in [
        ("dies", lambda: os.kill(os.getpid(), signal.SIGKILL)),
        ("hangs", partial(time.sleep, 60)),
        ("works", int),
    ]:
        if name not in trial.row.failed_peers:
            with trial.attempt(name):
                trial.row.peers[name] = call()


def failing_row(trial):
    raise RuntimeError("illegal\naddress")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="a spawned worker takes seconds to start")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_crash_costs_only_the_peer_or_the_row():
    with closing(Worker(patience=2, start_method="fork")) as worker:
        failed, row = (
            jobs.run_job(jobs.Job("", "", "", True, run), CPU, None, worker) for run in (failing_row, crashing_row)
        )
    assert failed.error == "RuntimeError: illegal address"
    assert row.failed_peers == {"dies": "the process ended with status -9", "hangs": "no answer in 2 s"}
    assert list(row.peers) == ["works"]
    assert not row.error


def process_id(announce):
    return os.getpid()


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="it waits for a forked worker's end")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_dies_between_rows_is_replaced():
    with closing(Worker(start_method="fork")) as worker:
        first = worker.run(process_id)
        os.kill(first, signal.SIGKILL)
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        assert worker.run(process_id) != first


def test_a_window_lowers_the_floor():
    position = torch.arange(50)
    distance = position[:, None] - position
    for queries, window in (50, None), (50, 7), (9, 45), (1, 60):
        assert causal_pairs(queries, 50, window) == ((distance >= 0) & (distance < (window or 50)))[-queries:].sum()
    windowed, short = paged_benchmark("", [4000], {}, window=128), paged_benchmark("", [128], {})
    assert (windowed.bytes, windowed.flops) == (short.bytes, short.flops)


def test_rows_have_names_of_their_own_and_serving_rows_a_real_peer():
    rows = [(entry.name, item) for entry in CATALOGUE for item in entry.benchmarks]
    assert len({(op, item.case) for op, item in rows}) == len(rows)
    serving = [item for _, item in rows if item.case.startswith("serving:")]
    assert len(serving) >= 69
    assert all(item.peers for item in serving)


def run_of(*rows, gpu="H100", **more):
    machine = {"gpu": gpu, "backend": gpu, "date": "", "versions": {}, "bandwidth_gb_per_s": 1, "peak_tflop_per_s": 1}
    return machine | {"rows": [row.as_json() for row in rows], **more}


def test_the_means_are_by_family_and_leave_out_stand_ins():
    results = run_of(
        Row("sampling", "sample", "a", 1, peers={"x": 9}, failed_peers={"y": "out differs"}),
        Row("attention", "attend", "serving: b", 4, peers={"x": 1, "y": 2}),
        Row("attention", "attend", "c", 1, peers={"x": 4}),
        Row("attention", "attend", "d", 1, peers={"two calls": 50}, stand_in=True),
        Row("attention", "attend", "e", 1, peers={"x": 50}, error="under the floor"),
    )
    assert family_table(results).splitlines()[2:] == [
        "| attention | 2 | 1.00 | 0.25 | 1 | 0.25 | 0.25 | `attend`, serving: b |",
        "| sampling | 1 | 9.00 | 9.00 |  |  |  | `sample`, a |",
    ]
    tables = benchmark_tables(results)
    assert all(text in tables for text in ("two calls (stand-in)", "y, `out differs`", "e: `under the floor`"))


def test_a_later_run_replaces_rows_and_failures():
    first = run_of(Row("f", "op", "a", 1), Row("f", "op", "b", 2), failed_rows=[{"op": "op", "case": "c"}])
    merged = merge_runs([first, run_of(Row("f", "op", "c", 4), Row("f", "op", "a", 3))])
    assert [(row["case"], row["us"]) for row in merged["rows"]] == [("a", 3), ("b", 2), ("c", 4)]
    assert merged["failed_rows"] == []
    with pytest.raises(ValueError, match="different machines"):
        merge_runs([first, run_of(gpu="H200")])
