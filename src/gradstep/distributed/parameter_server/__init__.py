"""Parameter servers on Ray.

In a worker: `settings` -> `worker` -> `weights`, `connection`.
In the actors: `chief` decides by the `membership` and the `quorum`, and has each `shard` run
the step. Between them travel `messages`, through Ray or over a `hotline`.
"""
