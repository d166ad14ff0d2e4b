"""Element types and errors: what every other layer shares."""
