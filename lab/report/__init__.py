"""A store's verdicts, errors and timings as one HTML page, and as Markdown."""
