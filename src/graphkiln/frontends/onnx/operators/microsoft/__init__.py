"""ONNX Runtime's own operators. Where their schemas leave room, they mean what its CPU kernels compute."""
