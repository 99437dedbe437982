"""What the installed torch and this process offer: devices, dtypes, private APIs, child processes."""
