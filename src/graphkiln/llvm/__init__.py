"""Kernel IR to a linked image. The only package that imports llvmlite or writes LLVM's syntax."""

from graphkiln.llvm.codegen import Machine, assembly, build_image, host_features

__all__ = ["Machine", "assembly", "build_image", "host_features"]
