"""Runs a tiny DeepSeek-V3 from Transformers on infernel's MLA, and compares the logits with the model's own.

The model expands every cached latent into a key and a value for each head. Here that expansion is absorbed into the
query and the output instead, so the paged cache holds one short row for each token.
"""

import copy

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from infernel import apply_rope, mla_attention, write_mla_cache

PAGE_SIZE = 4
CONFIG = DeepseekV3Config(
    vocab_size=97,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    initializer_range=0.2,
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=24,
    kv_lora_rank=32,
    qk_nope_head_dim=24,
    qk_rope_head_dim=16,
    v_head_dim=20,
    first_k_dense_replace=1,
    n_routed_experts=4,
    num_experts_per_tok=2,
    n_group=2,
    topk_group=1,
    moe_intermediate_size=32,
)


class AbsorbedAttention(torch.nn.Module):
    def __init__(self, original: torch.nn.Module, blocks: int) -> None:
        super().__init__()
        self.original = original
        expansion = original.kv_b_proj.weight.unflatten(0, (original.num_heads, -1))
        self.to_key, self.to_value = expansion.split([original.qk_nope_head_dim, original.v_head_dim], 1)
        self.cache = expansion.new_empty(blocks, PAGE_SIZE, original.kv_lora_rank + original.qk_rope_head_dim)

    def forward(self, hidden_states, position_embeddings, slots, batch, **_):
        layer, x = self.original, hidden_states[0]
        query = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).unflatten(1, (layer.num_heads, -1))
        query, rope_query = query.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], 2)
        latent, rope_key = layer.kv_a_proj_with_mqa(x).split([layer.kv_lora_rank, layer.qk_rope_head_dim], 1)
        cos_sin = torch.cat([table[0].chunk(2, 1)[0] for table in position_embeddings], 1)
        apply_rope(rope_query, rope_key[:, None], cos_sin, None, interleaved=layer.config.rope_interleave)

        write_mla_cache(layer.kv_a_layernorm(latent), rope_key, self.cache, slots)
        query = torch.einsum("thd,hdc->thc", query, self.to_key)
        attended = mla_attention(query, rope_query, self.cache, *batch, scale=layer.scaling)
        return layer.o_proj(torch.einsum("thc,hdc->thd", attended, self.to_value).flatten(1))[None], None


def step(model, tokens, block_table, first, last):
    """The logits of every sequence's tokens from `first` to `last`, run as one packed batch."""
    sequences, device = len(tokens), tokens.device
    positions = torch.arange(first, last, device=device)
    slots = block_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    seq_lens = torch.full((sequences,), last, device=device)
    query_starts = torch.arange(sequences + 1, device=device) * len(positions)
    result = model(
        tokens[:, first:last].reshape(1, -1),
        position_ids=positions.repeat(1, sequences),
        use_cache=False,
        slots=slots.flatten(),
        batch=(block_table, seq_lens, query_starts),
    )
    return result.logits.view(sequences, len(positions), -1)


@torch.no_grad()
def both_logits(device):
    """infernel's logits, from a prefill of 9 tokens and 3 decode steps, and the model's own."""
    torch.manual_seed(0)
    model = DeepseekV3ForCausalLM(CONFIG).to(device).eval()
    tokens = torch.randint(CONFIG.vocab_size, (2, 12), device=device)
    block_table = torch.randperm(tokens.numel() // PAGE_SIZE, device=device).view(len(tokens), -1)
    paged = copy.deepcopy(model)
    for layer in paged.model.layers:
        layer.self_attn = AbsorbedAttention(layer.self_attn, block_table.numel())
    steps = [step(paged, tokens, block_table, *span) for span in ((0, 9), (9, 10), (10, 11), (11, 12))]
    return torch.cat(steps, 1), model(tokens).logits


if __name__ == "__main__":
    ours, own = both_logits("cuda" if torch.cuda.is_available() else "cpu")
    print(f"largest logit {own.abs().max():.3g}, largest difference {(ours - own).abs().max():.3g}")
