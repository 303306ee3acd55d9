"""One run in this process: building its trainer, training step by step, evaluating, and parking it."""
