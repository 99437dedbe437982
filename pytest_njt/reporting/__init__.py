"""What comes of a run: the JSON and HTML reports, and drafted known issues."""
