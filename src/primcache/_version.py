"""The one place that has the version, for the build too."""

__version__ = "0.1.0"
