"""The generated code that walks a plan and shares it among threads."""
