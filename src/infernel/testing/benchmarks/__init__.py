"""Each op's benchmarks, and the other libraries' calls that they are compared with."""
