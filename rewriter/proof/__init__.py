"""Shows that a matched region computes what its MoeLayer says, on a reduced subgraph that needs no real weights."""
