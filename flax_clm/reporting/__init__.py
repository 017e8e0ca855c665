"""What a run tells its user: the progress bar, metrics.jsonl, TensorBoard and the model card."""
