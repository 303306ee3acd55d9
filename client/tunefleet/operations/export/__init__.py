"""Copies a run's model out of the fleet, ready to hand over."""

from tunefleet.operations.export.exported import ExportOptions
from tunefleet.operations.export.folder import export_model

__all__ = ["ExportOptions", "export_model"]
