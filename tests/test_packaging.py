"""The package as a user gets it, away from this checkout."""

import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from processes import without_interpreter

ROOT = Path(__file__).parent.parent
VLLM_ENTRY_POINTS = """
from importlib.metadata import entry_points
for group in "vllm.general_plugins", "vllm.platform_plugins":
    print(entry_points(group=group)["infernel"].load().__code__.co_filename)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_generates_text(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("infernel-*-py3-none-any.whl")
        assert requirement.stat().st_size < 1_000_000
    else:
        for command in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test":
            run("git", *command.split(), cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    # It would overwrite the Triton that ROCm's PyTorch brings.
    (installed,) = distributions(path=[str(site)])
    assert all("extra == 'dev'" in line for line in installed.requires if line.startswith("triton"))
    options = {"cwd": tmp_path, "env": without_interpreter() | {"PYTHONPATH": str(site)}}
    found = run(
        sys.executable, "-c", "from importlib.util import find_spec; print(find_spec('infernel').origin)", **options
    )
    assert found.startswith(str(site))
    assert run(sys.executable, "-c", VLLM_ENTRY_POINTS, **options).split() == [str(site / "_infernel_vllm.py")] * 2
    assert "Paris" in run(site / "bin" / "infernel", "generate", "What is the capital of France?", **options)


def test_the_cpu_path_needs_neither_triton_nor_transformers():
    program = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import torch, infernel.cli
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.inputs import Inputs
for entry in CATALOGUE:
    entry.function(**entry.samples[0].make(Inputs("cpu", entry.samples[0].dtypes[0])))
assert not torch.cuda.is_initialized()
"""
    run(sys.executable, "-c", program)
