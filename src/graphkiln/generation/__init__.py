"""Generating text with a compiled language model. It needs the runtime alone, and no compiler."""
