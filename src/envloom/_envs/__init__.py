"""Where envs come from. Start at ``catalogue.py``, which also says how to add a family."""
