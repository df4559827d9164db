"""The operators as Python sees them: their library, typed functions, and calls of them."""
