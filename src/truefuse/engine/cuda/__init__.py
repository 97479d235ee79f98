"""Runs plans on an NVIDIA GPU, through the driver alone."""

from truefuse.engine.cuda.driver import device_count
from truefuse.engine.cuda.runtime import CudaRuntime

__all__ = ["CudaRuntime", "device_count"]
