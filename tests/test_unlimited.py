"""An option's natural "no limit" value, such as `window=sys.maxsize`, gives the result of no limit."""

import inspect
import math
import sys
from typing import NamedTuple, get_args

import pytest
import torch
from batches import BATCHES, tensors_by_name
from catalogue_cases import assert_identical

import infernel
from infernel import BlockSparsity
from infernel.testing.catalogue import CATALOGUE
from infernel.testing.inputs import Inputs
from infernel.testing.ops.cache import table_write

# The interpreter is slow, so the kernels meet only the first of each.
COUNTS = sys.maxsize, 2**31 - 1, 2**32, 2**64
SIZES = math.inf, sys.float_info.max, torch.finfo(torch.float32).max


class Unlimited(NamedTuple):
    values: tuple
    ordinary: object
    """A value that is too large to matter in the batch, or that turns the option off."""


# By an option's name, so that a new op inherits it, or by `op.option`.
UNLIMITED = {
    "window": Unlimited(COUNTS, None),
    "lookahead": Unlimited(COUNTS, None),
    "softcap": Unlimited(SIZES, None),
    "limit": Unlimited(SIZES, None),
    "sparsity.block_size": Unlimited(COUNTS, 1024),
    "sparsity.local_blocks": Unlimited(COUNTS, 1024),
    "sparsity.stride": Unlimited(COUNTS, 1024),
    "max_length": Unlimited(COUNTS, None),
    "max_programs": Unlimited(COUNTS, None),
    "long_start": Unlimited(COUNTS, None),
    "vocab_size": Unlimited(COUNTS, None),
    "top_k": Unlimited(COUNTS, -1),
    "top_p": Unlimited(SIZES, 1.0),
    "min_p": Unlimited((-math.inf,), 0.0),
    "temperature": Unlimited(SIZES, 1e30),
}
# These are sizes, factors, offsets and the like, and limit nothing.
NOT_LIMITS = {
    *("scale", "key_scale", "value_scale", "cache_scale", "global_scale", "base", "eps", "weight_offset", "seed"),
    *("page_size", "block_size", "latent_size", "group_size", "max_queries", "bits", "zero_offset"),
    *("sparsity.head_step", "sparsity.rank", "min_peak", "limits", "threshold_single", "threshold_sum"),
    *("first_expert", "expert_count", "groups", "top_groups", "shared_experts", "sections"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "top_logprobs.count"),
    *("route_tokens.top_k", "build_tree.top_k", "padding_slot"),
}
# Calls in which an option applies, where the op's batch is not one.
MAKERS = {"max_length": lambda inputs, count: table_write(inputs, (18, 3), prompts=True, hostile=False)}


def numbers_in(name, annotation):
    """The option itself, or its fields if it is a named tuple."""
    if hasattr(annotation, "_fields"):
        fields = annotation.__annotations__.items()
        return {option for field, kind in fields for option in numbers_in(f"{name}.{field}", kind)}
    inner = (numbers_in(name, part) for part in get_args(annotation))
    return {name} if annotation in (int, float) else set().union(*inner)


def options_of(entry):
    functions = entry.function, getattr(infernel, entry.name, entry.function)
    parameters = [item for function in functions for item in inspect.signature(function).parameters.values()]
    return sorted(set().union(*(numbers_in(item.name, item.annotation) for item in parameters)))


LIMITS = [
    (entry, option)
    for entry in CATALOGUE
    for option in options_of(entry)
    if not {option, f"{entry.name}.{option}"} & NOT_LIMITS
]


def declared(entry, option):
    return UNLIMITED.get(f"{entry.name}.{option}", UNLIMITED.get(option))


def test_every_numeric_option_is_declared():
    assert [f"{entry.name}.{option}" for entry, option in LIMITS if not declared(entry, option)] == []


def result_with(entry, option, value, device):
    """On the op's last batch, which for attention is a prefill. Sparsity is only for its first, a decode step."""
    name, _, field = option.partition(".")
    batch = [batch for batch in BATCHES if batch.entry is entry][0 if field else -1]
    arguments = MAKERS.get(option, batch.make)(Inputs(device, batch.dtypes[0]), 1)
    # A short vocabulary is quicker to interpret.
    arguments |= {rows: arguments[rows][:, :100] for rows in ("logits", "probs") if rows in arguments}
    arguments[name] = BlockSparsity(16, 2, 3)._replace(**{field: value}) if field else value
    return tensors_by_name(arguments, entry.function(**arguments))


@pytest.mark.parametrize(
    ("entry", "option"), [pytest.param(e, o, id=f"{e.name}.{o}") for e, o in LIMITS if declared(e, o)]
)
def test_no_limit(entry, option, device, request):
    values, ordinary = declared(entry, option)
    expected = result_with(entry, option, ordinary, device)
    for value in values[:1] if "kernel_device" in request.fixturenames else values:
        assert_identical(result_with(entry, option, value, device), expected)
