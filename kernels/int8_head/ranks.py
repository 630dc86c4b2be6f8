"""How many outputs the recomputing modes cover. The kernels and the torch path share these."""

# Exact mode guarantees the unquantized logits of this many of the likeliest outputs.
EXACT_TOP_K = 64
# The shortlist is every output that reaches the best logit of this many buckets: about 480 of a large vocabulary.
SHORTLIST_RANK = 384
BUCKETS = 1024
