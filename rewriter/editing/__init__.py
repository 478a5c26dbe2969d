"""Copies a graph, writes new nodes into it, and removes what they replace."""
