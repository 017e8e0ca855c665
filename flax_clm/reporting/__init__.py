"""What a run tells its user: the progress bar, metrics.jsonl and TensorBoard."""
