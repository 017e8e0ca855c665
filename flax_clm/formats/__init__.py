"""Reading and writing files. Nothing here knows what a model is."""
