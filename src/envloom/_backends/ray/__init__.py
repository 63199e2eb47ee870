"""The Ray back end: each worker process runs under an actor, on any node of a cluster."""
