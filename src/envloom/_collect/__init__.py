"""Collects experience from a batch: rollouts and evaluations."""
