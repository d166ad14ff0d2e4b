"""Array functions beyond the primitives, as NumPy has them."""
