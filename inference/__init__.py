"""Volume in, masks out. Knows nothing of DICOM, the database or PyTorch."""

import os
import sys

# ONNX Runtime stores a device ID and sends usage data to Microsoft unless this is set before it
# loads (its Privacy.md). Child processes inherit the setting.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO imports its model converter if it can, and that sends usage data to Intel.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
