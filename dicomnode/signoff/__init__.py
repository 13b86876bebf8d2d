"""Sign-offs: what counts as one, which CT it belongs to, and whose scans it may serve."""
