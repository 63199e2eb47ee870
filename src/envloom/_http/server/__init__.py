"""``envloom serve``."""
