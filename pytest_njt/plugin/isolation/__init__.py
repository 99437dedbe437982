"""Runs cases in a child process, so that a crash or a hang costs one sample and not the run.

`supervisor` decides what a death means, `server` is what the child does with a case, and `spawned` gets a child that
could not be forked to that point. The child itself is `opdb.runtime.child`.
"""
