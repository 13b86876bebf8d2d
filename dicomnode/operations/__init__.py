"""Looking after a node: the operator's commands, backups, retention, notices and metrics."""
