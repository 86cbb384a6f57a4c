"""The figures of a report as terminal text and as an HTML page."""
