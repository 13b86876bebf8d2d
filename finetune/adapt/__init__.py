"""From a signed-off case to a patient's own model."""
