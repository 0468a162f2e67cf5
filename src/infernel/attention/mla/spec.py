"""What is compiled into the MLA kernels."""

from dataclasses import dataclass

from infernel.attention.mla.op import MlaAttention
from infernel.attention.mla.pairs_device import Codes, codes_of
from infernel.attention.tile_device import Spec
from infernel.attention.tuning import MIN_DOT
from infernel.runtime.plan import next_power_of_2
from infernel.runtime.target import Target


@dataclass(frozen=True, kw_only=True)
class MlaSpec(Spec):
    """The latents are the values, so `key_columns` counts the rotary keys alone."""

    rope_size: int
    rope_offset: int
    codes: Codes | None


def spec_of(call: MlaAttention, block_m: int, block_n: int, target: Target) -> MlaSpec:
    (_, heads, latent_size), rope_size = call.query.shape, call.rope_query.shape[2]
    codes = codes_of([call.cache, call.rope_keys], [latent_size, rope_size], target)
    narrowest = 2 * MIN_DOT if codes else MIN_DOT
    return MlaSpec(
        groups=1,
        group_size=heads,
        block_m=block_m,
        block_n=block_n,
        key_columns=max(next_power_of_2(rope_size), narrowest),
        value_columns=max(next_power_of_2(latent_size), narrowest),
        value_size=latent_size,
        table_stride=call.block_table.stride(1),
        lookahead=call.lookahead,
        softcap=call.softcap,
        rope_size=rope_size,
        rope_offset=latent_size if call.rope_cache is None else 0,
        codes=codes,
    )
