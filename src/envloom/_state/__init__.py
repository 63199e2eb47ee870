"""Saving an env's state, comparing two instances, and the journal of what an env was told."""
