"""The ONNX front end: the only package that imports onnx."""

from graphkiln.frontends.onnx.importer import import_model, is_model_proto

__all__ = ["import_model", "is_model_proto"]
