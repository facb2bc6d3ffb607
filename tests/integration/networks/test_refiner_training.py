import torch
from support.refiner import pack_image
from torchvision.ops import box_iou

from kindof import Recipe
from kindof.networks.decoders.refiner import Refiner, RefinerWindows


def make_rectangle_image():
    corner = torch.randint(10, 50, (2,))
    box = torch.cat([corner, corner + torch.randint(15, 50, (2,))])
    pixels = torch.randint(256, (3,)).repeat(112, 112, 1)
    pixels[box[1] : box[3], box[0] : box[2]] = torch.randint(256, (3,))
    return pack_image(pixels), box[None] / 112


def sample_rectangle_windows(refiner, image_count):
    windows = [refiner.sample_windows(*make_rectangle_image()) for _ in range(image_count)]
    return RefinerWindows(*map(torch.cat, zip(*windows, strict=True)))


def test_refiner_learns_to_locate_edges_within_a_token():
    torch.manual_seed(0)
    refiner = Refiner(Recipe().refiner)
    training = sample_rectangle_windows(refiner, 150)
    validation = sample_rectangle_windows(refiner, 20)
    optimizer = torch.optim.Adam(refiner.parameters(), 2e-3)
    for indices in torch.randint(len(training.boxes), (250, 64)):
        optimizer.zero_grad()
        sum(
            refiner.compute_losses(RefinerWindows(*(column[indices] for column in training))).values()
        ).backward()
        optimizer.step()
    refined_boxes, _ = refiner(validation.features.float(), validation.boxes)
    initial_iou = box_iou(validation.boxes, validation.target_boxes).diagonal().mean()
    refined_iou = box_iou(refined_boxes, validation.target_boxes).diagonal().mean()
    assert initial_iou < 0.6 < 0.75 < refined_iou
