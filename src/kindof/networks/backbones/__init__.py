"""Pretrained backbones: DINOv2 for the box decoders, and ResNets for the papers' networks."""
