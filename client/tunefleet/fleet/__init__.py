"""Reaches a fleet over HTTP, or starts one on this machine."""
