"""The sample families, and the axes that they are made of."""
