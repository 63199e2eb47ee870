"""A pickled ``Step`` of format version 1 names this module, so it must stay here."""

from envloom._data.step import _unpickle

__all__ = ["_unpickle"]
