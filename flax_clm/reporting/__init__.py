"""What a run tells its user: the progress bar, metrics.jsonl, the trackers and the model card."""
