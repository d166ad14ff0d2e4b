"""The ONNX front end. Only it and `onnx_backend` import onnx."""

from graphkiln.frontends.onnx.importer import import_model, is_model_proto
