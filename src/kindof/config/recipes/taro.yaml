# TARO as published. What its paper leaves out is PROB's, or is marked kindof.
name: taro
network: deformable-detr
head: taro
backbone: Ramos-Ramos/dino-resnet-50
size: 800
batch: 32
queries: 100
dropout: 0.1
detr: {width: 256, encoder_layers: 6, decoder_layers: 6, feed_forward: 1024}
taro: {objectness: sparsemax, relabel: true, couple: true, temperature: 1}
mining: {proposals: none}
loss_weights: {class: 2, objectness: 2, l1: 5, giou: 2}  # the last two are our reading of Table 4
augmentation: {flip: 0.5, crop: 0.5, smallest: 0.6}
selection: {labels: one}
schedule:
  optimiser: adamw
  weight_decay: 1e-4
  backbone_rate: 0.1
  clip: 0.1
  per_pass: 2
  tasks:
    - {memory: 850, train: {epochs: 50, learning_rate: 2e-4, drops: [40]}}
    - {memory: 1743, train: {epochs: 10, learning_rate: 2e-4}, replay: {epochs: 40, learning_rate: 2e-4, drops: [30]}}
    - {memory: 2361, train: {epochs: 15, learning_rate: 2e-4}, replay: {epochs: 50, learning_rate: 2e-4, drops: [40]}}
    - {memory: 2749, train: {epochs: 10, learning_rate: 2e-4}, replay: {epochs: 65, learning_rate: 2e-4, drops: [55]}}
benchmarks:
  s-owodb:
    schedule:
      tasks:
        - {memory: 850, train: {epochs: 40, learning_rate: 2e-4, drops: [30]}}
        - {memory: 1679, train: {epochs: 10, learning_rate: 2e-4}, replay: {epochs: 30, learning_rate: 2e-4, drops: [20]}}
        - {memory: 2345, train: {epochs: 10, learning_rate: 2e-4}, replay: {epochs: 30, learning_rate: 2e-4, drops: [20]}}
        - {memory: 2664, train: {epochs: 10, learning_rate: 2e-4}, replay: {epochs: 70, learning_rate: 2e-4, drops: [60]}}
  lvis:
    schedule:
      tasks:
        - train: {epochs: 60, learning_rate: 2e-4, drops: [50]}  # the drop is kindof's
