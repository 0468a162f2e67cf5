"""Runs a vLLM server with infernel under random traffic, and fails on an error, a compile or growth in memory.

python benchmarks/vllm_soak.py MODEL [--seconds N] [--length TOKENS] [--clients N] [ARGUMENTS OF vllm serve]

A model is a checkpoint, or a shape of vllm_speed.py. Clients stream answers over HTTP on loopback, with every kind of
sampling. Some hang up, some share a prefix, and some fill the length limit. The KV cache is so small that requests are
preempted. Memory is compared between the middle of the run and its end, since allocators grow to their peak at first.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
from vllm_models import QUIET, SHAPES, engine_options

MAX_GROWTH_BYTES = 32 * 2**20
PAGE, TOKENS = 16, range(10, 300)
SAMPLING = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 1.0, "top_k": 40, "seed": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"temperature": 1.2, "min_p": 0.05, "logit_bias": {"17": 2.0}},
    {"temperature": 0, "logprobs": 5, "return_tokens_as_token_ids": True},
)


def draw_request(draw: random.Random, limit: int) -> dict[str, Any]:
    answer = draw.randint(1, limit // 8)
    length = limit - answer if draw.random() < 0.05 else int((limit - answer) ** draw.random())
    shared = random.Random(draw.randrange(4)).choices(TOKENS, k=draw.choice([0, length // 2]))
    request = {"prompt": shared + draw.choices(TOKENS, k=length - len(shared)), "max_tokens": answer}
    return request | {"ignore_eos": True, "stream": True, "return_token_ids": True} | draw.choice(SAMPLING)


async def client(session: Any, seed: int, limit: int, deadline: float, counts: Counter[str]) -> None:
    draw = random.Random(seed)
    while time.monotonic() < deadline:
        request, received = draw_request(draw, limit), 0
        wanted = draw.randint(1, request["max_tokens"]) if draw.random() < 0.2 else request["max_tokens"]
        async with session.post("/v1/completions", json=request) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise RuntimeError(event)
                    if (received := received + len(event["choices"][0]["token_ids"])) >= wanted:
                        break
        if received < wanted:
            raise RuntimeError(f"an answer ended after {received} of {wanted} tokens")
        counts["completed" if received == request["max_tokens"] else "cancelled"] += 1
        counts["at the length limit"] += len(request["prompt"]) + request["max_tokens"] == limit


async def ask_worker(session: Any, method: str) -> Any:
    async with session.post("/collective_rpc", json={"method": method}) as response:
        return (await response.json())["results"][0]


async def soak(port: int, arguments: argparse.Namespace) -> dict[str, Any]:
    counts, usages = Counter[str](), []
    options = {"raise_for_status": True, "timeout": aiohttp.ClientTimeout(), "read_bufsize": 2**20}
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0), **options
    ) as s:
        await ask_worker(s, "prepare")
        for half in range(2):
            deadline = time.monotonic() + arguments.seconds / 2
            seeds = range(half, 2 * arguments.clients, 2)
            await asyncio.gather(*(client(s, seed, arguments.length, deadline, counts) for seed in seeds))
            usages.append(await ask_worker(s, "usage"))
        async with s.get("/metrics") as response:
            preemptions = re.findall(r"^vllm:num_preemptions_total\S* (\S+)", await response.text(), re.MULTILINE)
    growth = {f"growth in {key}": usages[1][key] - usages[0][key] for key in ("gpu_bytes", "host_bytes")}
    return {**counts, "preempted": round(sum(map(float, preemptions))), "compiled": usages[1]["compiled"], **growth}


def main(arguments: argparse.Namespace, others: list[str]) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        options = engine_options(arguments.model, Path(folder)) | {"host": "127.0.0.1", "port": port}
        blocks = max(2, arguments.clients // 12) * arguments.length // PAGE
        options |= {"max_model_len": arguments.length, "block_size": PAGE, "num_gpu_blocks_override": blocks}
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", options.pop("model")]
        command += [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        variables = os.environ | QUIET | {"INFERNEL_VLLM": "1", "VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": paths}
        command += ["--disable-uvicorn-access-log", *others]
        server = subprocess.Popen(command, env=variables, stdout=sys.stderr, start_new_session=True)
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    sys.exit("The server did not start: see its log above.")
                time.sleep(1)
            found = asyncio.run(soak(port, arguments))
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
    print(json.dumps(found, indent=1))
    return not found["compiled"] and max(found["growth in gpu_bytes"], found["growth in host_bytes"]) < MAX_GROWTH_BYTES


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help=f"the shapes are {', '.join(SHAPES)}")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--length", type=int, default=4096, metavar="TOKENS", help="the length limit")
    parser.add_argument("--clients", type=int, default=96)
    sys.exit(not main(*parser.parse_known_args()))
