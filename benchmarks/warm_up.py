"""Times the warm-up of a model with Llama 3.1 8B's shape: with an empty disk cache, and then in a new process."""

import os
import subprocess
import sys
import tempfile
import time

import torch

from infernel.models import LanguageModel, random_llama


def time_warm_up(label: str) -> None:
    model = LanguageModel(random_llama.random_decoder(torch.device("cuda")), None, frozenset())
    torch.cuda.synchronize()
    start = time.perf_counter()
    kernels = model.warm_up()
    torch.cuda.synchronize()
    print(f"{label}: {kernels} kernels in {time.perf_counter() - start:.1f} s, with {os.cpu_count()} cores")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("It needs a GPU.")
    if sys.argv[1:]:
        time_warm_up(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as cache:
            for label in "cold", "from disk":
                subprocess.run(
                    [sys.executable, __file__, label], env=os.environ | {"TRITON_CACHE_DIR": cache}, check=True
                )
