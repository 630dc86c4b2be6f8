"""EXL3 in SGLang."""
