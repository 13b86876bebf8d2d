"""The DICOM node: network, spool, jobs, RTSTRUCT and the `dicomnode` command."""
