"""From files, Hub datasets and Python objects to rows, read in chunks from any saved position."""
