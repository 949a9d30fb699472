"""Parameter servers on Ray.

In a worker: `parameter_server` -> `worker` -> `weights`, `connection`.
In the actors: `chief` decides by the `quorum`, and has each `shard` run the step.
Between them travel `messages`.
"""
