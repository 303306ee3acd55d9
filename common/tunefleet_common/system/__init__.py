"""The machine: devices, processes, files and settings."""
