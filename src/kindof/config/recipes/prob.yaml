# PROB, the baseline of both papers, with the settings of its authors' scripts.
name: prob
network: deformable-detr
head: prob
backbone: Ramos-Ramos/dino-resnet-50
size: 800
batch: 20
queries: 100
dropout: 0.1
detr: {width: 256, encoder_layers: 6, decoder_layers: 6, feed_forward: 1024}
prob: {temperature: 1.3, unknown_weight: 0.1}
mining: {proposals: none}
loss_weights: {class: 2, distance: 8e-4, l1: 5, giou: 2}
augmentation: {flip: 0.5, crop: 0.5, smallest: 0.6}
selection: {labels: every}
schedule:
  optimiser: adamw
  weight_decay: 1e-4
  backbone_rate: 0.1
  clip: 0.1
  per_pass: 5  # also the images that the objectness takes its statistics from
  tasks:
    - {memory: 850, train: {epochs: 41, learning_rate: 2e-4, drops: [35]}}
    - {memory: 1743, train: {epochs: 10, learning_rate: 2e-5}, replay: {epochs: 60, learning_rate: 2e-4, drops: [40]}}
    - {memory: 2361, train: {epochs: 10, learning_rate: 2e-5}, replay: {epochs: 60, learning_rate: 2e-4, drops: [35]}}
    - {memory: 2749, train: {epochs: 10, learning_rate: 2e-5}, replay: {epochs: 70, learning_rate: 2e-4, drops: [50]}}
benchmarks:
  s-owodb:
    loss_weights: {distance: 1e-3}
    schedule:
      tasks:
        - {memory: 850, train: {epochs: 41, learning_rate: 2e-4, drops: [31]}}
        - {memory: 1679, train: {epochs: 10, learning_rate: 2e-5}, replay: {epochs: 70, learning_rate: 2e-4, drops: [50]}}
        - {memory: 2345, train: {epochs: 10, learning_rate: 2e-5}, replay: {epochs: 70, learning_rate: 2e-4, drops: [50]}}
        - {memory: 2664, train: {epochs: 10, learning_rate: 2e-5}, replay: {epochs: 90, learning_rate: 2e-4, drops: [50]}}
  lvis:
    schedule:
      tasks:
        - train: {epochs: 60, learning_rate: 2e-4, drops: [50]}  # the drop is kindof's
