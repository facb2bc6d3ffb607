"""Mining: turn the unlabelled objects of training images into weighted unknown boxes, for any network."""

from kindof.mining.miner import Miner, check_proposal_source
from kindof.mining.sources import get_source_identity
from kindof.mining.structures import MinedBoxes, MiningImage

__all__ = ["MinedBoxes", "Miner", "MiningImage", "check_proposal_source", "get_source_identity"]
