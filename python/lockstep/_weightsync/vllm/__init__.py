"""Weight sync into vLLM.

In the trainer's process:

- ``trainer`` runs on every rank, and takes the servers through the stages of a sync.
- ``server_group`` makes each stage's requests to all servers, through one ``client`` for each.
- ``locks`` keeps other trainers away from the servers.
- ``logprobs`` checks that a server computes what the trainer does.

In each vLLM worker:

- ``worker`` is vLLM's weight transfer backend, and joins the trainer's session as one more rank.
- ``loader`` puts weights into the model, after a ``dry_run`` has shown that they fit.

Only the worker's modules import vLLM.
"""

PROTOCOL = 3
"""The version of the messages between trainers and workers. Raise it whenever they change."""
