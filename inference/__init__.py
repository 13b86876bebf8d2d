"""Volume in, masks out. Knows nothing of DICOM, the database or PyTorch."""
