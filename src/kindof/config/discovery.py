"""Settings of `discover`."""

from pydantic import Field, PositiveFloat, PositiveInt

from kindof.config.base import Probability, StrictModel


class DiscoveryConfig(StrictModel):
    """The `discovery` section of `model.json`. Similarities are cosines of appearance embeddings."""

    block_size: int = Field(default=3000, ge=4)  # maximum number of embeddings that are compared pairwise
    partition_rounds: PositiveInt = 4  # partitions into blocks; later ones rejoin split clusters
    partition_sample_size: PositiveInt = 1000  # embeddings that fit each 2-means split
    partition_iterations: PositiveInt = 5  # iterations of each 2-means split
    nested_box_fraction: Probability = 0.6  # intersection over the smaller area above which boxes nest
    min_group_images: PositiveInt = 2  # distinct images in a group, unless `min_size` is lower
    weak_score_fraction: Probability = 0.4  # of the unknown threshold; such a box can join a group
    growth_fraction: Probability = 0.85  # of `similarity`: the minimum mean similarity to a group's members
    merge_fraction: Probability = 0.7  # groups merge if their centroids' cosine is this far from it to 1
    min_kind_score: Probability = 0.3  # members' mean score for a taxonomy group to be suggested
    static_min_frames: PositiveInt = 5  # images that confirm a static object
    static_min_iou: Probability = 0.5  # minimum between two detections of one static object
    static_min_similarity: Probability = 0.9  # minimum between two detections of one static object
    static_confirmed_similarity: Probability = 0.75  # the same once confirmed, to tolerate occlusion
    max_outliers: PositiveInt = 40  # length of the rare list and of the atypical list
    rare_candidate_count: PositiveInt = 1000  # best-scoring ungrouped instances ranked for the rare list
    atypical_min_exemplars: PositiveInt = 5  # exemplars needed for a class to have a prototype
    atypical_min_distance: PositiveFloat = 1.25  # distance to the prototype, over the exemplar mean
    atypical_batch_size: PositiveInt = 4  # instances that each class adds to the list in round-robin order
    comparison_image_count: PositiveInt = 24  # images on which models are compared after learning a review
