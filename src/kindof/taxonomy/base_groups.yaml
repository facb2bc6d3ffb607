# The base groups of built taxonomies, with the WordNet senses that each covers. Model-labelled.
# A class joins the group whose sense is nearest above its own; in a tie, the one that is earlier in `senses`.
groups:
  living thing: [person, animal, plant, fungus, cell, microbe]
  animal: [mammal, bird, fish, reptile, amphibian, insect, shellfish]
  plant: [tree, flower]
  food: [fruit, vegetable, meat, seafood, dairy product, baked food, prepared food, sweet, seasoning, drink]
  vehicle: [land vehicle, aircraft, watercraft]
  household item: [furniture, appliance, container, kitchenware, linen, toiletry, decoration]
  equipment: [tool, electronics, machine, light, measuring instrument, musical instrument, weapon, fastener,
    sports equipment, toy, medical supply]
  personal item: [clothing, accessory, protective gear]
  clothing: [headwear, footwear]
  paper item: [reading matter, stationery, money]
  structure: [building, barrier, sign, post, road]
  natural feature: []
  body part: []
  material: []
  cover: []
  shape: []
  defect: []
senses:
  living thing: living_thing.n.01
  person: [person.n.01, homo.n.02, operator.n.02]
  animal: animal.n.01
  mammal: mammal.n.01
  bird: bird.n.01
  fish: fish.n.01
  reptile: reptile.n.01
  amphibian: amphibian.n.03
  insect: insect.n.01
  shellfish: [mollusk.n.01, crustacean.n.01]
  plant: [plant.n.02, plant_part.n.01]
  tree: tree.n.01
  flower: [flower.n.01, flower.n.02]
  fungus: fungus.n.01
  cell: cell.n.02
  microbe: microorganism.n.01
  food: [food.n.01, food.n.02, edible_nut.n.01]
  fruit: edible_fruit.n.01
  vegetable: vegetable.n.01
  meat: meat.n.01
  seafood: [seafood.n.01, fish.n.02]
  dairy product: dairy_product.n.01
  baked food: baked_goods.n.01
  prepared food: dish.n.02
  sweet: [sweet.n.03, dessert.n.01]
  seasoning: flavorer.n.01
  drink: beverage.n.01
  vehicle: [vehicle.n.01, conveyance.n.03]
  land vehicle: [wheeled_vehicle.n.01, public_transport.n.01, sled.n.01]
  aircraft: aircraft.n.01
  watercraft: vessel.n.02
  household item: [furnishing.n.02, cleaning_implement.n.01, fixture.n.01, floor_cover.n.01]
  furniture: furniture.n.01
  appliance: appliance.n.02
  kitchenware: [tableware.n.01, kitchen_utensil.n.01, crockery.n.01, cutlery.n.02]
  accessory: [jewelry.n.01, accessory.n.01, baggage.n.01, bag.n.04, spectacles.n.01, umbrella.n.01,
    backpack.n.01, wallet.n.01]
  container: container.n.01
  linen: [linen.n.03, bedclothes.n.01, towel.n.01, cushion.n.03]
  toiletry: [toiletry.n.01, cleansing_agent.n.01]
  decoration: [decoration.n.01, art.n.01]
  equipment: [equipment.n.01, device.n.01, tube.n.01]
  tool: [tool.n.01, implement.n.01, ladder.n.01]
  electronics: [electronic_equipment.n.01, electronic_device.n.01, computer.n.01, electrical_device.n.01,
    receiver.n.01, camera.n.01, display.n.06, keyboard.n.01, remote_control.n.01]
  machine: [machine.n.01, motor.n.01]
  light: source_of_illumination.n.01
  measuring instrument: measuring_instrument.n.01
  musical instrument: musical_instrument.n.01
  weapon: [weapon.n.01, weaponry.n.01]
  fastener: fastener.n.02
  sports equipment: [sports_equipment.n.01, game_equipment.n.01, sports_implement.n.01, ski.n.01,
    snowboard.n.01, surfboard.n.01, skateboard.n.01, sport.n.01]
  toy: plaything.n.01
  medical supply: [medicine.n.02, medical_instrument.n.01, dressing.n.04]
  personal item: []
  clothing: clothing.n.01
  headwear: headdress.n.01
  footwear: [footwear.n.01, footwear.n.02]
  protective gear: [protective_garment.n.01, body_armor.n.01, face_mask.n.01, mask.n.04]
  paper item: paper.n.01
  reading matter: [publication.n.01, print_media.n.01, book.n.02, document.n.01, card.n.02, card.n.03]
  stationery: [writing_implement.n.01, writing_paper.n.01]
  money: currency.n.01
  structure: [structure.n.01, facility.n.01]
  building: [building.n.01, housing.n.01, building_complex.n.01]
  barrier: barrier.n.01
  sign: [sign.n.02, signboard.n.01, visual_signal.n.01]
  post: post.n.04
  road: [road.n.01, path.n.02, paved_surface.n.01]
  natural feature: [geological_formation.n.01, body_of_water.n.01, rock.n.01, celestial_body.n.01]
  body part: body_part.n.01
  material: [material.n.01, fabric.n.01, building_material.n.01, metallic_element.n.01, plastic.n.01]
  cover: [protective_covering.n.01, top.n.09]
  shape: plane_figure.n.01
  defect: blemish.n.01
