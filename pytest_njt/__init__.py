"""The pytest plugin and the `pytest-njt` command, with the reports that both write, and the emulator."""

__version__ = "0.1.0"
