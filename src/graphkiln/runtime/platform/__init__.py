"""All that the runtime asks of the operating system."""
