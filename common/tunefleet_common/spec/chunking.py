"""How a run's steps divide into chunks. A run with fewer steps than chunks has one chunk per step."""


def chunks_done(step: int, total_steps: int, chunks: int) -> int:
    return step * min(chunks, total_steps) // total_steps


def progress(step: int, total_steps: int, chunks: int) -> float:
    """The share of a run's chunks that are done."""
    return chunks_done(step, total_steps, chunks) / min(chunks, total_steps)


def chunk_end(step: int, total_steps: int, chunks: int) -> int:
    """The last step of the chunk that continues from `step`: chunk k of n ends at ceil(k * total / n)."""
    return -(-(chunks_done(step, total_steps, chunks) + 1) * total_steps // min(chunks, total_steps))
