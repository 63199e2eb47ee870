"""The data of a step: spaces as columns, raw rows, and the ``Step`` that users get."""
