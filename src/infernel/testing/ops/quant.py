"""Samples of the number formats."""

from functools import partial

import torch

from infernel import convert_fp8
from infernel.runtime.checks import FP8
from infernel.testing.entry import EXACT, Arguments, Entry, Sample
from infernel.testing.inputs import Inputs

FP8_NAMES = dict(zip(FP8, ("e4m3", "e5m2", "fnuz"), strict=True))


def _every_half(inputs: Inputs, dtype: torch.dtype) -> Arguments:
    """Every fourth fp16 number: it has all the ties of every format, the subnormals, infinities and NaN."""
    halves = torch.arange(-(2**15), 2**15, 4, dtype=torch.int16).view(torch.float16)
    return {"x": inputs.tensor(halves, inputs.dtype), "dtype": dtype}


def _every_code(inputs: Inputs, dtype: torch.dtype) -> Arguments:
    return {"x": inputs.tensor(range(256), torch.uint8).view(dtype), "dtype": inputs.dtype, "scale": 0.05}


def _strided(inputs: Inputs) -> Arguments:
    out = inputs.poisoned(5, 40, 31, dtype=torch.float8_e4m3fn)[:, :37]
    x = inputs.normal(31, 5, 37, std=10).permute(1, 2, 0)
    return {"x": x, "dtype": out.dtype, "scale": inputs.tensor(0.05, torch.float32), "out": out}


ENTRIES = [
    Entry(
        "quant",
        convert_fp8,
        EXACT,
        samples=[
            *(
                Sample(f"encode {name}", partial(_every_half, dtype=fp8), every_target=True)
                for fp8, name in FP8_NAMES.items()
            ),
            *(
                Sample(f"decode {name}", partial(_every_code, dtype=fp8), every_target=True)
                for fp8, name in FP8_NAMES.items()
            ),
            Sample("strided, with a scale tensor", _strided),
        ],
    )
]
