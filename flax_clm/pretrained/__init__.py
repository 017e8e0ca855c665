"""Models in the form that transformers keeps them: a folder or Hub repository of config, tokenizer and weights."""
