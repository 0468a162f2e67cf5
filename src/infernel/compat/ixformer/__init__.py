"""The calls of `ixformer.inference.functions.vllm`."""
