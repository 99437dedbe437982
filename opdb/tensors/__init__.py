"""From a recipe to operands: their values, their memory and its guards."""
