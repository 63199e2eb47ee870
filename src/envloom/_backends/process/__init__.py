"""The process back end: shards in worker processes, rows in shared memory."""
