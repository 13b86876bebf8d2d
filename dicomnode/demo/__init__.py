"""`demo`: a node, a stand-in TPS, an average head, and a picture of the result."""

from pathlib import Path

AVERAGE_HEAD = Path(__file__).parent / "average-head.nii.gz"
