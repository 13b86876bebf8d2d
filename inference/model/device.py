"""Where a network may run."""

from enum import StrEnum


class Device(StrEnum):
    """A kind of processor. AUTO is the GPU where one works, and otherwise the CPU.

    CPU computes in bfloat16 if it has the instructions for that, and CPU_FLOAT32 never does.
    """

    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"
    CPU_FLOAT32 = "cpu-float32"

    @property
    def allows_gpu(self) -> bool:
        """Whether the GPU is to be used if it works."""
        return self in (Device.AUTO, Device.CUDA)

    @property
    def or_cpu(self) -> "Device":
        """This device, or the CPU if it is a GPU that cannot be used."""
        return Device.AUTO if self is Device.CUDA else self
