"""Plumbing that knows nothing of envs: errors, argument checks, pickling, cores and memory."""
