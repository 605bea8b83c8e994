"""The formats in which a product's operands are held, and the instructions that multiply them."""
