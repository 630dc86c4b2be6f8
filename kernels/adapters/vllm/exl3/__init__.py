"""The quantization method "exl3"."""
