"""Numerical building blocks. Where one has tuned forms, they share a signature with its plain reference."""
