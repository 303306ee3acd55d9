"""What users write: a sweep's spec, its checks, and the runs' configurations."""
