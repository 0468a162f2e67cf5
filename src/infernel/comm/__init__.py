"""All-reduce between the ranks of a tensor-parallel model."""
