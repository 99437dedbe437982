"""The pytest plugin: options, collection, isolation, sharding and reports."""
