# A frozen DINOv2, a dense box decoder and the TARO head. The detector's own boxes are mined as unknowns.
# It starts from no trained detector and no teacher, so it has seen no label of an unknown class.
name: strict
network: dino
head: taro
backbone: facebook/dinov2-small
size: 448
seed: 0
batch: 8
precision: mixed
queries: 300
dropout: 0.25  # fraction of training images whose appearance features are dropped
mosaics: {2: 1, 3: 1, 4: 2, 6: 4}  # for each grid size, how many mosaics contain each image
epochs: auto  # 4, or more for a small data set
head_epochs: auto  # 2, or more for a small data set
refiner_epochs: 4
hidden: 384
learning_rate: 0.004
head_learning_rate: 0.0007
weight_decay: 0.1
rarity_power: 0.5
plenty: 0
mining: {proposals: detector, per_image: 24, soft_labels: none, gate: false, self_training: false}
taro: {objectness: sparsemax, relabel: true, couple: true, temperature: 20}
