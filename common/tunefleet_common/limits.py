"""The limits on what users bring. Each lies well above ordinary use, and docs/limits.md states them."""

MAX_UPLOAD_BYTES = 64 << 30
MAX_LOG_BYTES = 64 << 20
