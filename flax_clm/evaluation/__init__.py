"""What an evaluation measures: the loss on validation data, benchmark tasks, and samples."""
