"""Runs cases in a child process, so that a crash or a hang costs one sample and not the run.

`supervisor` decides what a death means, `process` starts and ends a child, `channel` joins the two, `server` is what
runs in the child, and `spawned` gets a child that could not be forked to that point.
"""
