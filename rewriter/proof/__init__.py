"""Shows that a matched region computes what its MoeLayer says, on a miniature that needs no real weights."""
