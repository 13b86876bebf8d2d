"""Importing nnU-Net v2 models, without nnU-Net and without running their pickles."""
