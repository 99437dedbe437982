"""What comes of a run: the summary, the JSON and HTML reports, and drafted known issues."""
