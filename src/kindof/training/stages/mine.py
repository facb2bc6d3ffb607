"""The stage that adds mined boxes to the targets."""

from dataclasses import dataclass

from torch import Tensor

from kindof.mining import MinedBoxes
from kindof.training.inputs import build_mining_images
from kindof.training.state import Stage, TrainingState


@dataclass
class MineBoxes(Stage):
    """Mine unlabelled objects, once per `id`. With `self_training`, extend the previously mined boxes."""

    id: str
    self_training: bool = False

    def set_up(self, state: TrainingState) -> None:
        state.miner.check_source()

    def run(self, state: TrainingState) -> None:
        miner = state.miner

        def mine_boxes() -> dict[str, Tensor]:
            if not self.self_training:
                return miner.mine_boxes()._asdict()
            assert state.mined_boxes is not None
            return miner.mine_self_training(state.mined_boxes)._asdict()

        state.mined_boxes = MinedBoxes(**state.trainer.get_or_compute(self.id, mine_boxes))
        targets = miner.build_targets(state.mined_boxes)
        state.targets |= zip(state.data.training_examples, targets, strict=True)
        if state.show_mined:
            held_out = build_mining_images(
                state.spec, state.data.validation, state.inputs, state.trainer.dtype
            )
            miner.write_report(state.mined_boxes, held_out, state.show_mined)
