"""What each op should compute, slowly and obviously: plain dense tensors, one list element or component at a time."""
