# The strict recipe with the head in cosine_head.py. Run from this directory, or add it to PYTHONPATH.
name: strict
head: cosine_head:CosineHead
loss_weights: {is_object: 0.5}
