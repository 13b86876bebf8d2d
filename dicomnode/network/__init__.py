"""DICOM on the wire: the listener and the sender."""
