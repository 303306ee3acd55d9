"""What users do with a submitted sweep: wait, steer, evaluate, export and report."""
