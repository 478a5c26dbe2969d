"""Where the index arithmetic of a region can change its behaviour, and whether the probes get that far."""
