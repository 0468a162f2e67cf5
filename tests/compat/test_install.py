import os
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from processes import run_python

import infernel
from infernel.compat import install
from infernel.compat.__main__ import main

# It runs in a process of its own, since the real `sgl_kernel` claims the same op namespace.
PROGRAM = """
import importlib.util, sys, torch
import infernel.compat

assert not {"sgl_kernel", "ixformer", "paged_attention", "inference_ops_cuda"} & set(sys.modules)
assert not [entry for entry in sys.path if "_stand_in" in entry]

real = torch.library.Library("sgl_kernel", "FRAGMENT")
real.define("rmsnorm(Tensor x) -> ()")
try:
    infernel.compat.install("sgl_kernel")
    sys.exit("installed over the real ops")
except RuntimeError as error:
    assert "already loaded" in str(error) and "sgl_kernel" not in sys.modules
real._destroy()

for library in 2 * ["sgl_kernel", "ixformer", "paged_attention", "colossalai"]:
    infernel.compat.install(library)

import inference_ops_cuda, paged_attention, sgl_kernel.elementwise
import ixformer.inference.functions as functions
from ixformer.inference.functions import *
from ixformer.inference.functions.vllm import vllm_paged_attention_ixinfer
from sgl_kernel.kvcacheio import transfer_kv_per_layer
from paged_attention.platforms import current_platform
from sgl_kernel import build_tree_kernel
from sgl_kernel.elementwise import get_cuda_stream, is_hopper_arch
from sgl_kernel.flash_attn import maybe_contiguous
from sgl_kernel.sparse_flash_attn import maybe_contiguous
from sgl_kernel.utils import get_cuda_stream, is_hopper_arch
from sgl_kernel.version import __version__

assert "colossalai" not in sys.modules
assert importlib.util.find_spec("sgl_kernel") and importlib.util.find_spec("ixformer.inference.functions")
assert vllm_paged_attention is functions.vllm.vllm_paged_attention is vllm_paged_attention_ixinfer
assert transfer_kv_per_layer is sgl_kernel.transfer_kv_per_layer
assert paged_attention.ops.swap_blocks and sgl_kernel.__version__ == __version__ == "0.1.9"
assert current_platform is infernel.compat.paged_attention.platforms.current_platform

x, out = torch.tensor([[1.0, -2, 3, 0.5]]), torch.empty(1, 2)
torch.ops.sgl_kernel.silu_and_mul.default(out, x, 0)
for result in out, sgl_kernel.elementwise.silu_and_mul(x), inference_ops_cuda.silu_and_mul(x.view(2, 1, 2)):
    torch.testing.assert_close(result, torch.tensor([[2.1932, -0.1192]]), atol=1e-4, rtol=0)
"""


def test_an_unchanged_program_imports_and_runs():
    run_python("-c", PROGRAM)


@pytest.mark.parametrize(
    ("library", "module"),
    [
        ("sgl_kernel", "sgl_kernel"),
        ("ixformer", "ixformer"),
        ("ixformer", "ixformer._C"),
        ("paged_attention", "paged_attention"),
        ("colossalai", "inference_ops_cuda"),
    ],
)
def test_refuses_to_replace_a_loaded_library(library, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, real := ModuleType(module))
    with pytest.raises(RuntimeError, match="already loaded"):
        install(library)
    assert sys.modules[module] is real


def test_an_unknown_library_is_refused():
    with pytest.raises(ValueError, match="library must be one of"):
        install("flashinfer")


# What SGLang does: it asks for the version, and spawns workers that import the package afresh.
ENGINE = """
import importlib.metadata, multiprocessing, sys

if sys.argv[1:] == ["command"]:
    import sglang.srt

def work():
    from sgl_kernel.flash_attn import flash_attn_with_kvcache
    import sgl_kernel, torch
    assert sgl_kernel.__name__ == "infernel.compat.sgl_kernel" and torch.ops.sgl_kernel.rmsnorm
    assert importlib.metadata.version("sgl-kernel") == sgl_kernel.__version__

if __name__ == "__main__":
    if sys.argv[1:] == ["install"]:
        import infernel.compat
        infernel.compat.install("sgl_kernel")
    assert importlib.metadata.version("sgl-kernel") == "0.1.9"
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("way", ["command", "install"])
def test_an_engine_finds_the_stand_in_and_so_do_its_workers(way, tmp_path, monkeypatch):
    (engine := tmp_path / "engine.py").write_text(ENGINE)
    if way == "command":
        pytest.importorskip("triton")
        (package := tmp_path / "site" / "sglang").mkdir(parents=True)
        (package / "__init__.py").write_text("from triton.runtime.cache import default_dump_dir; default_dump_dir()")
        (package / "srt.py").write_text("import torch; torch._C._cpu._is_amx_tile_supported()")
        monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    launcher = ["-m", "infernel.compat", "sgl_kernel", sys.executable] if way == "command" else []
    run_python(*launcher, engine, way)


def test_the_command_names_what_it_cannot_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["infernel.compat", "sgl_kernel", "no-such-program"])
    with pytest.raises(SystemExit, match="127"):
        main()
    assert "cannot run no-such-program" in capsys.readouterr().err


def test_no_code_calls_a_helper_that_a_host_may_replace():
    """SGLang replaces `triton.next_power_of_2` with a function that no kernel can call."""
    use = re.compile(r"triton\.(next_power_of_2|cdiv)|from triton import .*(next_power_of_2|cdiv)")
    assert not [path for path in Path(infernel.__file__).parent.rglob("*.py") if use.search(path.read_text())]


REPLACED_HELPERS = """
import torch, triton
triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
triton.cdiv = lambda a, b: -(-a // b)
import infernel
from infernel.testing.cross_compile import TARGETS, compile_for

with torch.device("meta"):
    query, cache = torch.empty(512, 12, 128).half(), torch.empty(64, 16, 3, 128).half()
    table, lengths, starts = torch.empty(1, 32).int(), torch.empty(1).int(), torch.empty(2).int()
kernels = compile_for(TARGETS["sm_90"], lambda: infernel.paged_attention(query, cache, cache, table, lengths, starts))
assert {"list_work_kernel", "hopper_attention_kernel"} <= {kernel.name for kernel in kernels}
"""


@pytest.mark.cross_compile
def test_hoppers_prefill_compiles_after_a_host_replaces_tritons_helpers():
    run_python("-c", REPLACED_HELPERS)
