"""Makes samples, places a model, runs it and compares the results. Whatever runs a model goes through here."""
