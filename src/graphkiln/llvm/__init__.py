"""Kernel IR to a linked image. The only package that imports llvmlite or writes LLVM's syntax."""

from graphkiln.llvm.codegen import BASELINES, Machine, build_image, listings

__all__ = ["BASELINES", "Machine", "build_image", "listings"]
