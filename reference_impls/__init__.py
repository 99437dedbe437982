"""What each op should compute, slowly and obviously: dense tensors, one list element or component at a time."""
