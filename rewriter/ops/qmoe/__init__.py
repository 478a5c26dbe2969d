"""The QMoE operator: what it runs, and how its nodes are planned, written and read."""
