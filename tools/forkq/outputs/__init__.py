"""What a checked series becomes: a wheel, a source build, a checkout or a patched installation."""
