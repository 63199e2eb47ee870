"""The server behind ``envloom serve``.

The server's own process takes HTTP requests (``run``, ``guard``, ``app``) and keeps the list of
batches (``batches``). Each batch lives in a process of its own (``batch_process``), to which the
server relays that batch's requests unparsed (``process_handle``). There ``served_batch`` answers
them, or ``served_agents`` if the envs have several agents.

``routes`` and ``models`` define the API, once. The router, the checks of requests (``requests``)
and the OpenAPI document (``openapi``) are all derived from those two.
"""
