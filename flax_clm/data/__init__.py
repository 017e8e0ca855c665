"""From files to batches: sources yield documents, the cache holds their tokens, the loader cuts blocks."""
