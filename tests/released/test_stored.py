"""What a release stored still opens, and means the same."""

import json
import os
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import infernel
from released import RELEASES, each_release

FORMATS = {release.name: torch.load(release / "formats.pt") for release in RELEASES}
CALLS = [(release, label) for release, calls in FORMATS.items() for label in calls]


def copy_to(device, tensors):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), tensors)


def assert_same(results, expected, *, exactly):
    """Sums may be taken in another order, which moves a bf16 result by a step. A misread code moves it far more."""
    for result, stored in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert (result.dtype, result.shape) == (stored.dtype, stored.shape)
        tolerance = 0 if exactly or not stored.is_floating_point() else float(stored.abs().max()) / 128
        torch.testing.assert_close(result.cpu().double(), stored.double(), rtol=0, atol=tolerance)


def replay(release, label, device):
    function, arguments, options, expected = FORMATS[release][label]
    results = pkgutil.resolve_name(f"infernel:{function}")(*copy_to(device, arguments), **copy_to(device, options))
    assert_same(results, expected, exactly=not function.endswith("matmul"))


@pytest.mark.parametrize(("release", "label"), CALLS)
def test_a_format_is_written_and_read_as_it_was(release, label, device):
    replay(release, label, device)


@pytest.mark.parametrize(
    ("label", "function", "changed"),
    [
        ("AWQ: packing.pack_awq", "pack_awq", lambda codes: infernel.packing.pack_gptq(codes.T).T),
        ("NVFP4: packing.pack_nvfp4", "pack_nvfp4", lambda codes: codes[:, 1::2] | codes[:, ::2] << 4),
        ("QServe scales: packing.pack_qserve_groups", "pack_qserve_groups", lambda values: values),
    ],
)
def test_writing_another_layout_is_noticed(label, function, changed, monkeypatch):
    monkeypatch.setattr(infernel.packing, function, changed)
    with pytest.raises(AssertionError, match="Mismatched"):
        replay(RELEASES[0].name, label, "cpu")


@pytest.mark.parametrize("change", [{"shuffled": True}, {"zero_offset": 0}])
def test_reading_another_layout_is_noticed(change, monkeypatch):
    matmul = infernel.gptq_matmul
    monkeypatch.setattr(infernel, "gptq_matmul", lambda *arguments, **options: matmul(*arguments, **options | change))
    with pytest.raises(AssertionError, match="Mismatched"):
        replay(RELEASES[0].name, "GPTQ 4: gptq_matmul", "cpu")


@each_release
def test_an_exported_program_runs(release, device):
    program = torch.export.load(release / "program.pt2")
    assert torch.ops.infernel.paged_attention.default in {node.target for node in program.graph.nodes}
    inputs, expected = torch.load(release / "program_tensors.pt")
    assert_same(program.module()(*copy_to(device, inputs)), expected, exactly=False)


@each_release
def test_stored_benchmarks_are_read_whole(release):
    results = json.loads((release / "bench.json").read_text())
    tables = runpy.run_path(str(Path(__file__).parents[2] / "docs/build.py"))["benchmark_tables"](results)
    assert results["gpu"] in tables
    for row in results["rows"]:
        figures = [f"{row[key]:.1f}" for key in ("us", "floor_us", "peer_us") if row[key] is not None]
        cells = row["op"], row["case"], row["peer"] or "", *figures
        assert any(all(cell in line for cell in cells) for line in tables.splitlines()), row


def test_bench_still_writes_every_released_key(tmp_path):
    command = sys.executable, "-m", "infernel", "bench", "activation", "--json", tmp_path / "today.json"
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    today = json.loads((tmp_path / "today.json").read_text())
    assert today["rows"]
    for release in RELEASES:
        stored = json.loads((release / "bench.json").read_text())
        assert today["versions"].keys() >= {"infernel", "python", "cuda", "torch"}
        for old, new in (stored, today), *((stored["rows"][0], row) for row in today["rows"]):
            for key, value in old.items():
                # A CPU's run has no GPU and no peers.
                assert isinstance(new[key], type(value)) or (key in ("gpu", "peer", "peer_us") and new[key] is None)
