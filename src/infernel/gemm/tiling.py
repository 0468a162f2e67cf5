"""Launch choices for the matrix products."""

from dataclasses import dataclass, replace

from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target

# With more tokens than this, decoding a packed weight once into scratch beats decoding it for each tile of tokens.
EXPAND_ABOVE = 1024
# The same for the formats that are decoded an element at a time.
SLOW_EXPAND_ABOVE = 256
MAX_SPLITS = 8
# No split of K is made shorter than this.
MIN_SPLIT = 512
# In batch-invariant mode every product is tiled as one of this many tokens, the most that decode tiles take.
INVARIANT_TOKENS = 32
# The tokens and features of large products, and of all in `hopper_kernel`.
LARGE_TILE = 128, 256


@dataclass(frozen=True)
class Problem:
    batch: int
    tokens: int
    features: int
    depth: int
    x_bits: int
    weight_bits: int
    """Both as stored."""
    dot_bits: int
    kind: str
    """`dense`, `block_scaled`, `packed`, or `per_element` for a weight that is slow to decode."""
    by_feature: bool
    """Whether the weight is stored feature by feature, as all are but GPTQ's and AWQ's."""


@dataclass(frozen=True)
class Tiling:
    tokens: int
    features: int
    step: int
    """Columns of K to a step of the loop."""
    warps: int
    stages: int
    swapped: bool
    """Whether the weight is the left operand. Hopper takes that one from registers, where a packed weight is decoded,
    and wants 64 rows of it but only 8 of the other."""
    splits: int = 1
    """Programs that share K. A second kernel adds their sums in a fixed order."""
    band: int = 8
    """Programs go down this many tiles of tokens before they move on, so that they share the L2 cache."""
    prefetch: int = 0
    """Lines of each row of a dense weight that are brought into L2 while the kernel before still runs."""


def choose_tiling(problem: Problem, target: Target) -> Tiling:
    """Laid out for an H100, and shrunk to the registers and shared memory of other GPUs."""
    problem = replace(problem, tokens=target.planned_count(problem.tokens, INVARIANT_TOKENS))
    tiling = fit_tiling(preferred_tiling(problem, target), problem, target)
    programs = tile_count(problem, tiling.tokens, tiling.features)
    resident = target.sm_count * (2 if tiling.tokens < 64 and tiling.warps == 4 and problem.kind != "dense" else 1)
    splits = clamp(min(resident // programs, problem.depth // MIN_SPLIT), 1, MAX_SPLITS)
    # A power of two, so that few token counts compile a kernel of their own.
    return replace(tiling, splits=1 << splits.bit_length() - 1)


def tile_count(problem: Problem, tokens: int, features: int) -> int:
    return problem.batch * ceil_div(problem.tokens, tokens) * ceil_div(problem.features, features)


def allows_gluon(target: Target) -> bool:
    """Hopper's own kernels are chosen by the batch, so batch-invariant mode goes without them."""
    return target.has(Feature.WGMMA) and not target.batch_invariant


def prefers_hopper_kernel(problem: Problem, target: Target) -> bool:
    """Once tiles of half its size would take more than one wave."""
    fills = 2 * problem.tokens > LARGE_TILE[0] and 2 * tile_count(problem, *LARGE_TILE) > target.sm_count
    return fills and allows_gluon(target)


def fewest_programs(tiles: int, target: Target) -> int:
    """Those that take no more waves than one for each SM would. The rest would only compete for L2 and power."""
    return ceil_div(tiles, ceil_div(tiles, target.sm_count))


def preferred_tiling(problem: Problem, target: Target) -> Tiling:
    tokens = clamp(next_power_of_2(problem.tokens), 16, 128)
    # 128 bytes of a row, the widest that shared memory is swizzled over.
    line = 1024 // problem.dot_bits
    is_large = (
        tokens == 128 and tile_count(problem, *LARGE_TILE) >= target.sm_count and target.arch in ("sm_90", "sm_100")
    )
    # Whether tiles of 64 features all run at once, two to an SM.
    is_one_wave = tile_count(problem, tokens, 64) <= 2 * target.sm_count
    if problem.kind == "per_element":
        return Tiling(min(tokens, 64), 64, 32, 4, 1, True)
    if problem.kind == "packed":
        if tokens <= 32 and is_one_wave and problem.by_feature:
            return Tiling(tokens, 128, 256, 8, 4, True)
        if tokens <= 32:
            # In one wave, so many stages that two programs fit an SM but not three, which would spread them unevenly.
            stages = (6 if tokens == 16 else 4) if is_one_wave else 3
            return Tiling(tokens, 64, 256, 4, stages, True)
        if is_large and problem.tokens > 128:
            return Tiling(256, 128, line, 8, 4, True)
        if is_large:
            return Tiling(tokens, 128, 2 * line, 8, 4, True)
        return Tiling(tokens, 64, 128, 4, 3 if problem.dot_bits == 16 else 4, True)
    if tokens <= 32:
        if problem.kind == "block_scaled":
            return Tiling(tokens, 64, 128, 4, 5, True)
        return Tiling(tokens, 64, 2 * line, 4, 4, True, prefetch=4)
    step = 128 if problem.kind == "block_scaled" else line
    if is_large:
        return Tiling(*LARGE_TILE, step, 8, 4, False)
    return Tiling(tokens, 128, step, tokens // 16, 5, False, prefetch=4)


def fit_tiling(tiling: Tiling, problem: Problem, target: Target) -> Tiling:
    can_shorten = problem.kind != "block_scaled"
    if can_shorten:
        tiling = replace(tiling, step=min(tiling.step, max(next_power_of_2(problem.depth), 64)))
    while _shared_memory(tiling, problem, target) > target.shared_memory:
        if tiling.stages > 3:
            tiling = replace(tiling, stages=tiling.stages - 1)
        elif can_shorten and tiling.step > 64:
            tiling = replace(tiling, step=tiling.step // 2)
        elif tiling.stages > 2:
            tiling = replace(tiling, stages=2)
        elif tiling.tokens > 16:
            tiling = replace(tiling, tokens=tiling.tokens // 2)
        else:
            break
    return tiling


def _shared_memory(tiling: Tiling, problem: Problem, target: Target) -> int:
    """An estimate from above: the stages with room for scales, and a widened copy of emulated fp8."""
    scale_bits = {"dense": 0, "block_scaled": 1}.get(problem.kind, 4)
    stage = tiling.tokens * problem.x_bits + tiling.features * (problem.weight_bits + scale_bits)
    # Before Hopper, NVIDIA's tensor cores take both operands from registers.
    is_widened = problem.x_bits < problem.dot_bits and not (target.has(Feature.PTX) and not target.has(Feature.TMA))
    widened = (tiling.tokens + tiling.features) * problem.dot_bits if is_widened else 0
    return (tiling.stages * stage + widened) * tiling.step // 8
