"""Shows envs in a terminal, and records them."""
