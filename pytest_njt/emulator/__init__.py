"""Runs an unmodified CUDA build of torch without a GPU, by standing in for CUDA's libraries and interpreting its PTX.

The work is done by the C++ in `source/`. The Python here finds the build, compiles that C++, and starts a command with
it preloaded. None of it imports torch or opdb, or knows an op.
"""
