"""Fitting transforms and weights to data, one block of the model at a time."""

from .report import Report
from .run import calibrate_, calibrate_streamed
from .source import Source

__all__ = ["Report", "Source", "calibrate_", "calibrate_streamed"]
