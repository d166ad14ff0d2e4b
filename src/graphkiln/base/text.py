"""Showing names that came from other people's models."""


def visible(text: str) -> str:
    """The text with escapes spelt out for what cannot be seen or encoded, or what a terminal or a parser would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
