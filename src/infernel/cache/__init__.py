"""The paged KV cache: its layouts, writes and block copies."""
