"""The fault run. With `--full` it runs at the size that docs/reliability.md reports."""
