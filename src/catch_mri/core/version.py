"""The package version, importable from every layer."""

__version__ = "0.7.1"
