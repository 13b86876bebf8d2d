"""What the tests build on: CT series, a node in its own process, and a scripted TPS."""
