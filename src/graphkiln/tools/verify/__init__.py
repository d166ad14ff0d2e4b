"""Holding a compiled model against an independent evaluation of its source, and finding where they part."""

from graphkiln.tools.verify.verdict import Verdict, verify_source
