"""Batches over HTTP: the ``server``, its Python ``client``, and the ``wire`` formats of both."""
