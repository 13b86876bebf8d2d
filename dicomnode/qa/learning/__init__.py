"""Which sign-offs a candidate learns from, and the test that it must pass to be offered."""
