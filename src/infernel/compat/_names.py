"""Lets errors speak of arguments by the original's names."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# What the replaced libraries call each native argument. A function's signature picks among them.
_ORIGINALS = {
    "a": "v_a",
    "a_lse": "s_a",
    "accepted": "accept_token_num",
    "b": "v_b",
    "b_lse": "s_b",
    "bits": "weight_bits",
    "block_experts": "experts_ids expert_ids",
    "block_size": "block_size_m",
    "block_table": "block_tables page_table",
    "cache": "kv_cache kv_c_and_k_pe_cache src_cache",
    "cos_sin": "cos_sin_cache cos",
    "destination_ids": "dst_indices",
    "destinations": "dst",
    "down_shapes": "problem_sizes2",
    "dtype": "out_dtype",
    "eps": "epsilon",
    "expert_count": "num_experts",
    "final_uniforms": "uniform_samples_for_final_sampling",
    "first_child": "retrive_next_token",
    "flags": "x",
    "gate_up_shapes": "problem_sizes1",
    "global_scale": "input_global_scale input_scale",
    "global_scales": "input_global_scale",
    "group_scales": "scales_i8",
    "group_zeros": "zeros",
    "groups": "g_idx num_expert_group",
    "hidden": "k",
    "ids": "topk_ids reorder_topk_ids",
    "index": "dst2src_map expert_map",
    "input": "input_tensor",
    "intermediate": "n",
    "key": "k",
    "key_scale": "k_scale",
    "key_starts": "seq_starts",
    "latent": "kv_c kv_c_int8",
    "latent_scales": "kv_c_scale",
    "latent_size": "kv_lora_rank",
    "logits": "gating_output input_tensor",
    "lse": "s_merged",
    "mask": "tree_mask",
    "min_peak": "eps",
    "new_latent": "k_c_normed",
    "new_rope_key": "k_pe",
    "new_state": "new_kv",
    "next_sibling": "retrive_next_sibling",
    "node_index": "retrive_index",
    "norm_bias": "bias",
    "norm_weight": "weight",
    "offsets": "expert_offsets input_offset_by_experts",
    "out": "output y renorm_probs output_q out_feats v_merged dst gateup_input down_input C",
    "out_starts": "output_indptr",
    "pair_weights": "topk_weight",
    "pairs": "sorted_token_ids sorted_ids input_permutation",
    "parents": "parent_list",
    "path": "accept_index",
    "per_token": "use_per_token_if_dynamic",
    "permutation": "g_idx",
    "places": "token_expert_indices token_expert_indicies",
    "positions": "input_positions",
    "prompt_starts": "cu_seqlens",
    "query": "q q_nope",
    "query_scales": "query_scale",
    "rejected_probs": "draft_probs",
    "rope_key": "k_pe k_pe_int8",
    "rope_query": "q_pe",
    "rope_scales": "k_pe_scale",
    "row_starts": "cu_seq_lens",
    "rows": "indices",
    "scale": "output_s sm_scale",
    "scale_offsets": "blockscale_offsets output_scale_offset_by_experts",
    "scales": "output_s output_scale a1_scales",
    "seed": "generator",
    "selected": "selected_index",
    "seq_lens": "context_lens sequence_lengths verified_seq_len",
    "shared_experts": "num_fused_shared_experts",
    "slopes": "slope",
    "slot_scales": "kv_cache_scale src_cache_scale",
    "slots": "slot_mapping src2dst permutation output_permutation",
    "source_ids": "src_indices",
    "sources": "src",
    "starts": "input_indptr",
    "state": "past_kv",
    "target_tokens": "target_predict",
    "threshold_sum": "threshold_acc",
    "tokens": "input_tokens predicts",
    "top_groups": "topk_group",
    "top_k": "topk",
    "total": "num_tokens_post_pad num_tokens_post_padded",
    "uniforms": "uniform_samples",
    "value": "v",
    "value_scale": "v_scale",
    "weight": "qweight qweights kernel b b_fp4 B",
    "weight_offset": "w_szs",
    "weight_scale": "scales_b wscales",
    "weight_scales": "scales_b block_scale_b b_blockscale w_scale",
    "weights": "topk_weights factors",
    "x": "input ins in_feats a input_tensor gateup_output down_output a_fp4 A",
    "x_scale": "scales_a ascales",
    "x_scales": "scales_a block_scale_a a_blockscale a_scale",
    "x_sum": "a_ssums",
    "zeros": "qzeros",
}


def own_names(function: Callable[P, R]) -> Callable[P, R]:
    """A failed check's message starts with the native op's name for the argument. This puts the function's there."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            parameters = inspect.signature(function).parameters
            if found := re.match(r"(\w+)(?:\[\d+\])?( must .*)", str(error), re.DOTALL):
                own = [name for name in (found[1], *_ORIGINALS.get(found[1], "").split()) if name in parameters]
                error.args = (own[0] + found[2],) if own else error.args
            raise

    return call
