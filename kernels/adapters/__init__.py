"""The engines' side of the patches. Each module is written once for all releases, and a patch imports it."""
