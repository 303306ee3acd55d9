"""The limits on users' input. Each limit is well above ordinary use, and docs/limits.md states them all."""

MAX_UPLOAD_BYTES = 64 << 30
MAX_LOG_BYTES = 64 << 20

MAX_SPEC_BYTES = 4 << 20
MAX_REQUEST_BYTES = 16 << 20
MAX_NESTING = 50
"""Applies to a spec and to a row. Arrow, which holds the rows on the workers, stops at 64."""
MAX_NUMBER = 1 << 64
MAX_NAME_LENGTH = 100
MAX_TAGS = 50
MAX_USER_LENGTH = 256
MAX_CHANGES = 1000
MAX_FAULTS = 100

MAX_RUNS = 20_000
MAX_SWEEP_BYTES = 128 << 20
"""The total size of the configurations of a spec's runs, which both the controller and Redis hold in memory."""
MAX_CHUNKS = 1_000_000
MAX_EXAMPLES = 100
"""In each prompt of a few-shot baseline."""

MAX_MIXTURE_ENTRIES = 100
MAX_REPEAT = 1000

MAX_ROW_BYTES = 32 << 20
MAX_COLUMNS = 20_000
MAX_DOCUMENT_BYTES = 1 << 30
"""A JSON object that holds all the rows, which has to be read whole."""
MAX_PACKING = 200
"""The highest compression ratio that a file may have. Text reaches about 20, and deflate 1,032 at most."""
ANY_PACKING_BYTES = 256 << 20
"""Up to this unpacked size, a file may have any compression ratio."""

VALUE_BYTES = 8
"""The bytes counted for each value, on top of its text, when a size is estimated without serializing."""
