"""Functions that look at, or change, a whole model."""

from .summary import summary

__all__ = ["summary"]
