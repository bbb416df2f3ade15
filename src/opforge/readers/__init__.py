"""Readers of other frameworks' model files: one package per format, beside the modules that they share."""
