"""Nodes and tables outside the experts that can become one."""
