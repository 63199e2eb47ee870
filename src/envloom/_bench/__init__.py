"""Measures envloom beside other ways to step the same envs."""
