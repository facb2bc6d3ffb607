# For a GPU: the strict recipe, and then the backbone and both heads together, on augmented images.
name: unfrozen
network: dino
head: taro
backbone: facebook/dinov2-small
size: 448
batch: 16
augmentation: {flip: 0.5, crop: 0.7, smallest: 0.4, colour: 0.3}
schedule:
  optimiser: adamw
  weight_decay: 0.05
  backbone_rate: 0.05
  warm_up: 200
  clip: 2
  per_pass: 16
  tasks:
    - train: {epochs: 12, learning_rate: 2e-4, drops: [9]}
    - train: {epochs: 6, learning_rate: 2e-4}
      replay: {epochs: 12, learning_rate: 2e-4, drops: [9]}
