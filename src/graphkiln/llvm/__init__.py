"""Kernel IR to a linked image. The only package that imports llvmlite or writes LLVM's syntax."""

from graphkiln.llvm.codegen import BASELINES, Machine, assembly, build_image, host_features

__all__ = ["BASELINES", "Machine", "assembly", "build_image", "host_features"]
