"""Each file turns what is stored into sections of the page."""
