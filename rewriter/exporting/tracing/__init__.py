"""transformers' own code in, a float graph out. Only the exporter's process imports these modules, and torch."""
