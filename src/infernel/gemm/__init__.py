"""GEMMs of 16-bit and quantized operands: `out[M, N] = x[M, K] @ weight[N, K].T`."""
