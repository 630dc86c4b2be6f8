"""The three-way merge of one patch onto another release. docs/merge.md describes the algorithm.

Throughout, *base* is the file before the patch, *mine* the file after it, and *theirs* the new release's.
"""
