"""The PyTorch side: networks, training and export."""
