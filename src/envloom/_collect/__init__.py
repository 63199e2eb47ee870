"""Runs a policy on a batch: ``rollout``, ``evaluate``, and the splits that are evaluated.

``rollout`` runs a loop from ``collectors``, which fills a ``buffer`` with the envs' raw rows and
``extras`` with what the policy adds. ``evaluate`` has a loop of its own, and takes its statistics
from ``intervals`` and ``repeats``. Both call the policy through ``decision.decide``.
"""
