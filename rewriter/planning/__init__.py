"""Sites and options in, a plan out: formats, sizes and the budget. No weight is read through."""
