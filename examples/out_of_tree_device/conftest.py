import toy_device  # noqa: F401  Once torch reports a device, pytest-njt runs on it.
