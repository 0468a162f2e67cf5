"""Tensor-parallel models give the single process's tokens."""

import socket
import subprocess
import sys

import pytest
import torch
from processes import without_interpreter
from ranks import LOOPBACK, run_checks
from tiny_models import CONFIGS, save_with_tokenizer, tiny_model

from infernel.comm.communicator import Communicator
from infernel.models import DEFAULT_MODEL, ModelError, load_model
from infernel.models.checkpoint import decoder_from
from infernel.models.decode_loop import DecodeLoop, prefill
from infernel.models.parallel import common_seed, shard_model, sum_outputs

CPU = torch.device("cpu")
PROMPTS = [[5, 17, 3, 88, 41, 9, 60, 2, 33], [71, 4]]
STEPS = 8


@torch.inference_mode()
def decode(decoder):
    lengths = list(map(len, PROMPTS))
    cache = decoder.allocate_cache([length + STEPS for length in lengths])
    loop = DecodeLoop(decoder, cache, lengths, prefill(decoder, cache, PROMPTS, chunk=6))
    logits = []
    for _ in range(STEPS):
        logits.append(loop.logits.clone())
        loop.step()
    return torch.stack(logits)


def every_architecture(rank):
    with Communicator(rank.group, CPU) as communicator:
        first, second = (rank.gather(common_seed(communicator)) for _ in range(2))
        assert first[0] == first[1] != second[0] == second[1]
        for model_type in CONFIGS:
            model = tiny_model(model_type, intermediate_size=81)
            expected = decode(decoder_from(model, CPU))
            shard_model(model, rank.rank, rank.size)
            decoder = decoder_from(model, CPU)
            sum_outputs(decoder, communicator)
            logits = decode(decoder)
            assert (decoder.layers[0].attention.heads, decoder.layers[0].attention.kv_heads) == (2, 1)
            assert torch.equal(logits.argmax(-1), expected.argmax(-1)), f"{model_type} gives other tokens"
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
            assert all(torch.equal(logits, other) for other in rank.gather(logits)), f"{model_type}'s ranks differ"


def test_two_ranks_give_the_single_processs_tokens(tmp_path):
    run_checks([(every_architecture, 2)], tmp_path, 240)


def test_a_head_count_that_does_not_divide_is_refused():
    with pytest.raises(ModelError, match=r"4 attention heads and 2 KV heads .* over 4 ranks; .* must be 1 or 2$"):
        shard_model(tiny_model("llama"), 0, 4)


def torchrun(ranks, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = without_interpreter() | LOOPBACK | {"NCCL_SOCKET_IFNAME": "lo"}
    command = [*launcher, "-m", "infernel", "generate", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            output, errors = run.communicate(timeout=90 if torch.cuda.is_available() else 400)
        finally:
            # Unlike a kill, this lets torchrun end its workers.
            run.terminate()
    assert run.returncode == 0, errors[-4000:]
    return output


def assert_torchrun_prints_the_same(model, prompt):
    output = torchrun(3, prompt, "--model", model, "--dtype", "float32", "--max-new-tokens", STEPS)
    (text,) = load_model(model, device=CPU, dtype=torch.float32).generate(prompt, max_new_tokens=STEPS).texts
    answer, summary = output.rsplit("\n\n", 1)
    assert answer == text
    assert summary.count("tokens/s") == 1
    assert "3 ranks" in summary


@pytest.mark.gpu
def test_torchrun_generates_on_three_ranks(tmp_path):
    """The next test does this on CPUs, but needs a download."""
    model = tiny_model("llama", num_attention_heads=6, num_key_value_heads=3, eos_token_id=None)
    assert_torchrun_prints_the_same(save_with_tokenizer(model, tmp_path), "w5 w17 w3 w88")


@pytest.mark.network
def test_torchrun_generates_with_the_default_model():
    assert_torchrun_prints_the_same(DEFAULT_MODEL, "What is a GPU kernel?")
