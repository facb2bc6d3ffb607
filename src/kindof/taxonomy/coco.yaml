# COCO's 80 classes: each group lists its direct members. Model-labelled, guided by WordNet.
groups:
  living thing: [person, potted plant, animal]
  animal: [bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe]
  vehicle: [airplane, boat, land vehicle]
  land vehicle: [bicycle, car, motorcycle, bus, train, truck]
  household item: [furniture, appliance, electronics, container, utensil, book, clock, teddy bear]
  furniture: [chair, couch, bed, dining table, toilet, bench]
  appliance: [microwave, oven, toaster, sink, refrigerator, hair drier]
  electronics: [tv, laptop, mouse, remote, keyboard, cell phone]
  container: [bottle, wine glass, cup, bowl, vase]
  utensil: [fork, knife, spoon, scissors, toothbrush]
  food: [fresh food, prepared food]
  fresh food: [banana, apple, orange, broccoli, carrot]
  prepared food: [sandwich, hot dog, pizza, donut, cake]
  street fixture: [traffic light, fire hydrant, stop sign, parking meter]
  personal gear: [accessory, sports equipment]
  accessory: [backpack, umbrella, handbag, tie, suitcase]
  sports equipment: [frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket]
# The senses that the namer maps to each group: categories, never the group's own members. A classifier often
# predicts an object's use, so a drink counts as a container and a sport as its equipment.
senses:
  living thing: living_thing.n.01
  animal: animal.n.01
  vehicle: conveyance.n.03
  land vehicle: [wheeled_vehicle.n.01, public_transport.n.01]
  household item: [furnishing.n.02, plaything.n.01, timepiece.n.01, publication.n.01, bedclothes.n.01, linen.n.03, toiletry.n.01]
  furniture: [furniture.n.01, seat.n.04]
  appliance: [appliance.n.02, plumbing_fixture.n.01]
  electronics: [electronic_equipment.n.01, electronic_device.n.01, computer.n.01, peripheral.n.01, telecommunication_system.n.01]
  container: [container.n.01, crockery.n.01, beverage.n.01]
  utensil: [utensil.n.01, cutlery.n.02, tool.n.01, cleaning_implement.n.01]
  food: [food.n.01, food.n.02]
  fresh food: [produce.n.01]
  prepared food: [nutriment.n.01, baked_goods.n.01]
  street fixture: [sign.n.02, visual_signal.n.01]
  personal gear: [clothing.n.01, footwear.n.02]
  accessory: [accessory.n.01, bag.n.01, baggage.n.01, neckwear.n.01, jewelry.n.01, headdress.n.01]
  sports equipment: [sports_equipment.n.01, sports_implement.n.01, game_equipment.n.01, sport.n.01]
