"""A GEMM and the op after it, in fewer launches where there are few tokens."""
