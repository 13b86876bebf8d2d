"""A package, so that the node which these tests share stops when they end."""
