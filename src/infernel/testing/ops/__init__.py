"""The catalogue's entries: each op's samples and tolerances."""
