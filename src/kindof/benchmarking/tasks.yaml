# The classes that each task adds, in COCO's spellings.
m-owodb:
  - [airplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, dining table, dog, horse, motorcycle,
     person, potted plant, sheep, couch, train, tv]
  - [truck, traffic light, fire hydrant, stop sign, parking meter, bench, elephant, bear, zebra, giraffe,
     backpack, umbrella, handbag, tie, suitcase, microwave, oven, toaster, sink, refrigerator]
  - [frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
     tennis racket, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake]
  - [bed, toilet, laptop, mouse, remote, keyboard, cell phone, book, clock, vase, scissors, teddy bear,
     hair drier, toothbrush, wine glass, cup, fork, knife, spoon, bowl]
s-owodb:
  - [airplane, bicycle, bird, boat, bus, car, cat, cow, dog, horse, motorcycle, sheep, train, elephant, bear,
     zebra, giraffe, truck, person]
  - [traffic light, fire hydrant, stop sign, parking meter, bench, chair, dining table, potted plant,
     backpack, umbrella, handbag, tie, suitcase, microwave, oven, toaster, sink, refrigerator, bed, toilet,
     couch]
  - [frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
     tennis racket, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake]
  - [laptop, mouse, remote, keyboard, cell phone, book, clock, vase, scissors, teddy bear, hair drier,
     toothbrush, wine glass, cup, fork, knife, spoon, bowl, tv, bottle]
