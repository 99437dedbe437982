"""The longer subcommands of `pytest-njt`, whose arguments `cli.py` parses."""
