# The network that `kindof pretrain` trains. `train --from` such a model tunes all above the backbone.
name: transformer
network: transformer
head: taro
size: 384
seed: 0
batch: 4
precision: mixed
queries: 200
mosaics: {2: 1}  # for each grid size, how many mosaics contain each image
epochs: auto  # 4, or more for a small data set
learning_rate: 0.0006
plenty: 0
loss_weights: {objectness: 1}
mining:  # the initial model's own boxes are the unknown objects
  proposals: detector
  per_image: 48
  score_powers: {iou: 0, refined_iou: 0, foreground: 0, objectness: 1}
  min_score: 0.12
  full_confidence_score: 0.6
training: {auto_min_steps: 300, max_query_bank_views: 3000}
