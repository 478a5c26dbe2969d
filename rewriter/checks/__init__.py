"""What judges a written model: validation, `eval` and the smoke test."""
