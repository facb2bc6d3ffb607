import pytest
import torch
from support.samples import make_shape_images

from kindof.config import Preprocessing
from kindof.config.inputs import AugmentationConfig
from kindof.networks import Targets
from kindof.training.inputs.transforms import augment_image


@pytest.mark.parametrize("resize", ["stretch, bicubic", "short side, bicubic"])
def test_augmented_boxes_cover_their_objects(resize):
    ((image, objects),) = make_shape_images(1, seed=0)
    boxes = torch.tensor([box for _, box in objects]) / torch.tensor(image.size * 2)
    ones = torch.ones(2)
    targets = Targets(boxes, torch.arange(2), ones > 0, ones, torch.empty(0, 4), ones > 0)
    preprocessing = Preprocessing(size=224, resize=resize)
    shapes = set()
    for seed in range(30):
        pixels, augmented = augment_image(image, targets, AugmentationConfig(), preprocessing, seed)
        shapes.add(pixels.shape)
        box_mask = torch.zeros(pixels.shape[:2], dtype=torch.bool)
        for x1, y1, x2, y2 in (augmented.boxes * torch.tensor(pixels.shape[1::-1] * 2)).round().int():
            box_mask[y1:y2, x1:x2] = True
        assert ((pixels[..., 1] < 80) != box_mask).float().mean() < 0.015
    assert (len(shapes) == 1) == resize.startswith("stretch")
