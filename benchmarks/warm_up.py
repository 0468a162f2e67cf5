"""Times the warm-up of a model with Llama 3.1 8B's shape: with an empty disk cache, and then in a new process.

python benchmarks/warm_up.py results.json
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from infernel.models import LanguageModel, random_llama
from infernel.testing.results import describe_machine


def time_warm_up() -> dict[str, float]:
    model = LanguageModel(random_llama.random_decoder(torch.device("cuda")), None, frozenset())
    torch.cuda.synchronize()
    start = time.perf_counter()
    kernels = model.warm_up()
    torch.cuda.synchronize()
    return {"kernels": kernels, "seconds": round(time.perf_counter() - start, 2)}


def main(path: Path) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        for case in "cold", "from disk":
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rows.append({"case": case, **process.submit(time_warm_up).result()})
            print(rows[-1], flush=True)
    results = describe_machine(torch.device("cuda")) | {"cores": os.cpu_count(), "rows": rows}
    path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a GPU.")
    main(Path(sys.argv[1]))
