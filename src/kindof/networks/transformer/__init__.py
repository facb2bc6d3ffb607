"""The transformer network: a dense proposal head and a query decoder, on a fine-tuned ViT's features."""
