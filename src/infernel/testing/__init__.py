"""The op catalogue, and the tools that test, compile and time every op in it."""
