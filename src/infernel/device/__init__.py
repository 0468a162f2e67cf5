"""Triton and Gluon functions that several families share, each beside what builds its kernel arguments."""
