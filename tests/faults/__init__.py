"""The fault run. `pytest tests/faults --full -s` runs it at full size, and prints its figures."""
