"""Three-way merging of one patch onto another release: by lines first, then by what the Python means.

Throughout, *base* is the file before the patch, *mine* the file after it, and *theirs* the new release's.
"""
