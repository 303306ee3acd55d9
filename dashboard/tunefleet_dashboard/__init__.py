"""Builds the HTML page of the dashboard and the report. Private to tunefleet."""
