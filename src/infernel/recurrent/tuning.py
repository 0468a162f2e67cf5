"""The recurrent ops' tuned numbers."""

from dataclasses import dataclass, replace

import torch

from infernel.recurrent.conv import CausalConv1d
from infernel.recurrent.delta_rule import GatedDeltaRule
from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Table


@dataclass(frozen=True, kw_only=True)
class LightningConfig:
    max_columns: int
    """Of a head's state, to a program."""
    tile: int
    """The elements of the state that it holds at once."""
    num_warps: int


LIGHTNING = Table(sm_90=LightningConfig(max_columns=64, tile=8192, num_warps=8))


@dataclass(frozen=True, kw_only=True)
class DeltaStepConfig:
    tile: int
    """The elements of a head's state that a program holds."""
    num_warps: int
    registers: int
    """For each thread. Left to itself the assembler saves registers by holding loads back."""


DELTA_STEP = Table(sm_90=DeltaStepConfig(tile=1024, num_warps=1, registers=96))


@dataclass(frozen=True, kw_only=True)
class DeltaChunkConfig:
    chunk: int
    rows: int
    """Of a head's state, to a program of the scan."""
    lead: int
    """Where two programs share a strip, the percentage of the chunks whose outputs the first writes. Otherwise 0."""
    stages: int
    num_warps: int
    solve_registers: int
    """A limit for each thread of the solve, whose latencies only other programs on its SM can hide."""


_FEW_SEQUENCES = DeltaChunkConfig(chunk=64, rows=64, lead=74, stages=3, num_warps=4, solve_registers=168)
_MANY_SEQUENCES = replace(_FEW_SEQUENCES, rows=128, num_warps=8)
_SMALL_TILES = replace(_FEW_SEQUENCES, chunk=32, stages=2)
_FP32_TILES = replace(_FEW_SEQUENCES, chunk=16, rows=32, stages=1)
_LARGE_TILES = _FEW_SEQUENCES, _MANY_SEQUENCES
# The large tiles overflow tensor memory, which is where later GPUs with Hopper's shared memory keep accumulators.
DELTA_CHUNK = Table(sm_90=_LARGE_TILES, interpreter=_LARGE_TILES, other=(_SMALL_TILES, _SMALL_TILES))


def delta_operand(call: GatedDeltaRule) -> torch.dtype:
    """fp16 lacks the range for a state. A short key puts large entries there, which bf16 would round too coarsely."""
    return torch.bfloat16 if call.query.dtype == torch.bfloat16 and call.key.shape[2] >= 64 else torch.float32


def delta_chunk_config(call: GatedDeltaRule, target: Target) -> DeltaChunkConfig:
    _, heads, value_size, key_size = call.states.shape
    # By size class, so that a warm-up on powers of two meets each choice.
    states = next_power_of_2(call.slots.shape[0]) * heads
    if delta_operand(call) != torch.bfloat16 or key_size > 128:
        config = _FP32_TILES
    elif target.shared_memory < 220 * 1024:
        config = _SMALL_TILES
    else:
        few, many = DELTA_CHUNK[target]
        config = many if value_size > few.rows and states * ceil_div(value_size, few.rows) > target.sm_count else few
    rows = clamp(next_power_of_2(value_size), 16, config.rows)
    is_shared = 2 * states * ceil_div(value_size, rows) <= target.sm_count
    return replace(config, rows=rows, lead=config.lead if is_shared else 0)


@dataclass(frozen=True, kw_only=True)
class DeltaSm90Config:
    rows: int
    """Of a head's state, to a program: 64 for each consumer warpgroup."""
    solve_programs: int
    """For each head of a sequence, if the solve is a launch of its own. Otherwise 0."""
    num_stages: int
    key_registers: int
    query_registers: int
    """For each thread of the two solvers. The consumers get the rest."""


_WHOLE_STATES = DeltaSm90Config(rows=128, solve_programs=0, num_stages=3, key_registers=80, query_registers=80)
_HALF_STATES = replace(_WHOLE_STATES, rows=64, key_registers=96, query_registers=112)
MAX_SOLVE_PROGRAMS = 4


def delta_sm90_config(call: GatedDeltaRule, target: Target) -> DeltaSm90Config:
    """SMs to spare go to the other half of each state, and then to the solve. Both shorten the chain of chunks."""
    # By the sequences' size class alone, so that a warm-up need not pair it with each of the tokens'.
    sms_each = target.sm_count // (next_power_of_2(call.slots.shape[0]) * call.states.shape[1])
    if sms_each < 2:
        return _WHOLE_STATES
    if sms_each < 4:
        return _HALF_STATES
    return replace(_HALF_STATES, solve_programs=min(sms_each - 2, MAX_SOLVE_PROGRAMS))


@dataclass(frozen=True, kw_only=True)
class ConvConfig:
    tokens: int
    """Of one sequence, to a program. With `query_starts` it is at least the widest convolution's history."""
    max_columns: int
    num_warps: int


CONV_DECODE = Table(sm_90=ConvConfig(tokens=1, max_columns=256, num_warps=4))
CONV_DRAFT = Table(sm_90=ConvConfig(tokens=8, max_columns=256, num_warps=4))
CONV_PREFILL = Table(sm_90=ConvConfig(tokens=16, max_columns=512, num_warps=4))


def conv_config(call: CausalConv1d, target: Target) -> ConvConfig:
    return (CONV_DECODE if call.query_starts is None else CONV_PREFILL if call.accepted is None else CONV_DRAFT)[target]
