# The entry point has the module's name, so this loads the plugin in a bare checkout and is a no-op once installed.
pytest_plugins = ["pytest_njt.plugin", "pytester"]
