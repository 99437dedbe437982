"""The pytest plugin: options, collection, isolation, sharding and reports."""

__version__ = "0.1.0"
