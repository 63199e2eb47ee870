"""The ``envloom`` command."""
