"""`vllm serve` as an operator starts it, and what the plugin's variables do."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers
from vllm_engines import QUIET, WITH_PLUGIN, tiny

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 400
open_url = build_opener(ProxyHandler({})).open


@contextmanager
def server(log, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", *arguments, "--host=127.0.0.1", f"--port={port}"]
    variables = outside() | WITH_PLUGIN | {"INFERNEL_LOG": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(command, env=variables, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + PATIENCE
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()[-4000:]
            assert time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def outside():
    """This process's environment, less what its own engines and `conftest.py` have added."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "INFERNEL_", "TRITON_", "CUDA_"))} | QUIET


@pytest.mark.network
def test_a_server_answers_a_chat_with_transformers_tokens(tmp_path):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    messages = [{"role": "user", "content": "What is a GPU kernel?"}]
    chat = {"messages": messages, "temperature": 0, "max_tokens": 24, "return_token_ids": True}
    options = "--dtype=float32", "--enforce-eager", "--max-model-len=256", f"--kv-cache-memory-bytes={2**26}"
    with server(log := tmp_path / "log", folder, *options) as url:
        request = Request(f"{url}/v1/chat/completions", json.dumps(chat).encode(), {"Content-Type": "application/json"})
        answer = json.load(open_url(request, timeout=PATIENCE))
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert answer["choices"][0]["token_ids"] == expected.tolist()
    assert log.read_text().count(" serves:") == 1
    assert "found no GPU" in log.read_text()
    for op in "paged_attention", "write_cache", "rms_norm", "gated_activation", "sample":
        assert f"{op}(" in log.read_text()


def python(program, **variables):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=outside() | variables, capture_output=True, text=True, cwd=Path(__file__).parent)


LOAD = "from vllm.plugins import load_general_plugins; load_general_plugins()"
RELEASE = (
    "from importlib import metadata as m; v = m.version; m.version = lambda n: '0.99.0' if n == 'vllm' else v(n)\n"
)


def test_without_the_variable_nothing_of_ours_is_imported():
    ours = "{'infernel', '_infernel_vllm'} & {*sys.modules}"
    run = python(f"{LOAD}; import sys; from vllm.platforms import current_platform; print({ours})")
    assert run.stdout.splitlines()[-1] == "{'_infernel_vllm'}"


def test_a_front_end_gets_our_ops_without_importing_the_compiler():
    """A graph from the compile cache needs the ops, and is loaded with no fusion."""
    names = "linear_and_norm linear_and_activation norm_and_quantize activation_and_quantize rope_and_write"
    program = f"""{LOAD}
import sys, torch
assert all(hasattr(torch.ops.vllm, "infernel_" + name) for name in {names.split()})
assert "vllm.compilation.backends" not in sys.modules
"""
    run = python(program, INFERNEL_VLLM="1")
    assert run.returncode == 0, run.stderr


def test_an_unknown_family_is_an_error_that_lists_the_known_ones():
    run = python(LOAD, INFERNEL_VLLM="1", INFERNEL_VLLM_FAMILIES="norm,atention")
    assert run.returncode
    assert "must list some of attention, mla, " in run.stderr
    assert "got 'atention'" in run.stderr


def test_an_untested_release_gets_one_warning():
    run = python(RELEASE + LOAD, INFERNEL_VLLM="1")
    assert (run.returncode, (run.stdout + run.stderr).count("vLLM 0.99.0 is untested")) == (0, 1)


def test_a_release_that_does_not_fit_is_an_error_that_names_those_that_do():
    run = python(
        f"{RELEASE}from vllm.platforms.interface import Platform; del Platform.get_moe_backends\n{LOAD}",
        INFERNEL_VLLM="1",
    )
    assert run.returncode
    assert "vLLM 0.99.0 does not fit" in run.stderr
    assert "tested with vLLM 0.35" in run.stderr


def test_families_can_be_left_to_stock_and_batch_invariance_carries_over(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    program = f"""
from vllm_engines import *
from infernel.runtime.mode import current_mode
with engine({str(tmp_path)!r}) as llm, ops_called() as called:
    generate(llm, PROMPTS[:1])
    assert served(llm) == {{"attention", "norm"}}
assert called == {{"paged_attention", "write_cache", "rms_norm"}} and current_mode().batch_invariant
"""
    variables = {"INFERNEL_VLLM_FAMILIES": "norm, attention", "VLLM_BATCH_INVARIANT": "1", "TRITON_INTERPRET": "1"}
    run = python(program, **variables)
    assert run.returncode == 0, run.stderr[-4000:]
    assert "stock: INFERNEL_VLLM_FAMILIES leaves it out" in run.stdout
