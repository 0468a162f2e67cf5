import json

import torch
from typer.testing import CliRunner

from infernel.cli import app


def infernel(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"TRITON_INTERPRET": None, "COLUMNS": "160"})


def test_bench_writes_its_rows(tmp_path):
    result = infernel("bench", "activation", "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert torch.__version__.startswith(results["versions"]["torch"])
    assert results["rows"]
    for row in results["rows"]:
        assert row.keys() >= {"family", "op", "case", "us", "floor_us", "torch_us", "peer", "peer_us"}
        assert row["case"] in result.stdout
