"""Prints what the installed vLLM requires, less the gigabytes that only a GPU needs. `make test-vllm` installs that."""

import re
from importlib.metadata import requires

ONLY_FOR_GPUS = "torch|pynv|nvidia|nvtx|flashinfer|apache-tvm|tilelang|fastsafe|instanttensor|quack|tokenspeed|humming"

if __name__ == "__main__":
    print(*(line for line in requires("vllm") if not re.match(f"({ONLY_FOR_GPUS})|.*extra ==", line, re.I)), sep="\n")
