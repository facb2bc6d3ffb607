# TAPM. The settings are those of its predecessor MEPU, or are marked kindof.
name: tapm
network: faster-rcnn
head: flat
backbone: Ramos-Ramos/dino-resnet-50  # kindof
size: 800
batch: 16
queries: 1000
rcnn: {pyramid_width: 256, width: 1024, regions: 512}
flat: {unknown_gain: 5, veto: 0.5}
mining: {proposals: freesolo, per_image: 5, soft_labels: tail, gate: true, self_training: true}
loss_weights: {class: 1, open_set: 1, deltas: 1, anchor_objectness: 1, anchor_deltas: 1, centerness: 1, iou: 1}
augmentation: {flip: 0.5, crop: 0, smallest: 0.6}  # kindof
selection: {labels: every, nms: 0.5, known_cut: 0.05, unknown_cut: 0.01}
schedule:
  optimiser: sgd
  weight_decay: 1e-4
  backbone_rate: 1
  warm_up: 1000
  clip: 10  # kindof
  per_pass: 4
  distil: false
  # The steps are MEPU's. The epochs are kindof's: they reach those steps at 16,000 images.
  tasks:
    - memory: 850
      train: {epochs: 70, learning_rate: 0.02, drops: [47, 62], most_steps: 70000}
      self_training: {epochs: 23, learning_rate: 0.002, most_steps: 23000}
    - memory: 2749  # kindof: PROB's last limit, for every later task
      train: {epochs: 70, learning_rate: 0.02, drops: [47, 62], most_steps: 70000}
      self_training: {epochs: 23, learning_rate: 0.002, most_steps: 23000}
      replay: {epochs: 20, learning_rate: 0.0005, most_steps: 2000}
benchmarks:
  s-owodb:
    flat: {veto: 0.3}
