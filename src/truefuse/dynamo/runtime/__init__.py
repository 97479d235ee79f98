"""The modules that run engines."""

from truefuse.dynamo.runtime._TorchTensorRTModule import TorchTensorRTModule

PythonTorchTensorRTModule = TorchTensorRTModule

__all__ = ["PythonTorchTensorRTModule", "TorchTensorRTModule"]
