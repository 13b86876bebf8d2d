"""A signed-off scan as a guide to the same patient's next one."""
