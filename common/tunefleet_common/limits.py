"""The limits on what users bring. Each lies well above ordinary use, and docs/limits.md states them."""

MAX_UPLOAD_BYTES = 64 << 30
MAX_LOG_BYTES = 64 << 20

MAX_SPEC_BYTES = 4 << 20
MAX_REQUEST_BYTES = 16 << 20
MAX_NESTING = 50
"""Of a spec, and of a row. Arrow, which holds the rows on the workers, stops at 64."""
MAX_NUMBER = 1 << 64
MAX_NAME_LENGTH = 100
MAX_USER_LENGTH = 256
MAX_CHANGES = 1000
MAX_FAULTS = 100

MAX_RUNS = 20_000
MAX_SWEEP_BYTES = 128 << 20
"""The configurations of all the runs that a spec makes. The controller holds them, and so does Redis."""
MAX_CHUNKS = 1_000_000

MAX_ROW_BYTES = 32 << 20
MAX_COLUMNS = 20_000
MAX_DOCUMENT_BYTES = 1 << 30
"""A JSON object that holds all the rows, which has to be read whole."""
MAX_PACKING = 200
"""How many times its size a packed file may unpack to. Text reaches about 20, and deflate 1,032 at most."""
ANY_PACKING_BYTES = 256 << 20
"""Up to this size, a file may be packed however tightly."""

VALUE_BYTES = 8
"""What each value counts for, beside its text, where a size is taken without writing anything out."""
