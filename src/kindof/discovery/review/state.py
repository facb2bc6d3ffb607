"""`Review`: the decisions on the groups of `groups.json`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from kindof.discovery.outputs import COCO_FILE
from kindof.discovery.review.decision_file import DecisionFile, Decisions, ReviewItemNotFound
from kindof.discovery.review.decisions import (
    DISMISS,
    Crop,
    ReviewedGroup,
    ReviewImage,
    ReviewSnapshot,
    get_group_state,
)
from kindof.discovery.review.validation import validate_box, validate_class_name
from kindof.errors import KindofError
from kindof.system.filesystem import PathLike
from kindof.taxonomy import Taxonomy, normalize_name


class Review(DecisionFile):
    """The groups in `directory`, an output of `discover`. Safe for concurrent threads and processes.

    Each decision is on disk when its method returns. An unknown number raises `ReviewItemNotFound`.
    """

    def __init__(self, directory: PathLike) -> None:
        path = Path(directory).expanduser().absolute() / COCO_FILE
        if not path.is_file():
            raise KindofError(
                f"{directory} has no {COCO_FILE}; give the --out directory of discover or audit"
            )
        super().__init__(path)

    @property
    def run_id(self) -> str:
        """A digest of the images and the detected boxes. Decisions do not change it; a regrouping does."""
        return self._get_snapshot().run_id

    @property
    def groups(self) -> list[ReviewedGroup]:
        """The groups in rank order, with those of the same name merged."""
        return self._get_snapshot().groups

    @property
    def training_crops(self) -> dict[str, list[Crop]]:
        """The crops that `learn` would train on for each name, with `dismiss` last."""
        crops: dict[str, list[Crop]] = defaultdict(list)
        for group in sorted(self.groups, key=lambda group: group.state == "dismissed"):
            if group.state != "open" and group.selected_crops:
                crops[DISMISS if group.state == "dismissed" else group.name] += group.selected_crops
        return dict(crops)

    @property
    def box_counts(self) -> dict[str, int]:
        """The number of `training_crops` for each name."""
        return {name: len(crops) for name, crops in self.training_crops.items()}

    def get_group(self, number: int) -> ReviewedGroup:
        if group := next((group for group in self.groups if number in group.category_ids), None):
            return group
        raise ReviewItemNotFound(f"there is no group {number} under review")

    def get_crop(self, number: int) -> Crop:
        if crop := self._get_snapshot().crops.get(number):
            return crop
        raise ReviewItemNotFound(f"there is no crop {number} under review")

    def get_image(self, number: int) -> ReviewImage:
        if image := self._get_snapshot().images.get(number):
            return image
        raise ReviewItemNotFound(f"there is no image {number} under review")

    def name(self, group: int, name: str, taxonomy: Taxonomy | None = None) -> None:
        """Give group number `group` the class name `name`, merging it with any group of that name.

        Raises:
            KindofError: `name` is empty, too long, unprintable, reserved, or a group of `taxonomy`.
        """
        name = validate_class_name(name, taxonomy.leaves if taxonomy else ())
        if taxonomy and name in taxonomy and taxonomy.get_spelling(name) in taxonomy.groups:
            raise KindofError(f"'{name}' is one of the model's kinds; give the class a narrower name")
        if get_group_state(name) == "dismissed":
            self.dismiss(group)
            return
        with self.lock():
            namesakes = [other for other in self.groups if normalize_name(other.name) == normalize_name(name)]
            groups = [self.get_group(group), *namesakes]
            self._save_as_one_group(f"name group {group} '{name}'", groups, name)

    def dismiss(self, group: int) -> None:
        """Mark `group` so that `learn` trains the model not to report such objects."""
        with self.lock():
            self._save_as_one_group(f"dismiss group {group}", [self.get_group(group)], DISMISS)

    def merge(self, group: int, into: int) -> None:
        """Merge two groups under the name of `into`, or that of `group` if only it has a class name."""
        with self.lock():
            source = self.get_group(group)
            target = self.get_group(into)
            name = source.name if source.state == "named" and target.state != "named" else target.name
            self._save_as_one_group(f"merge group {group} into group {into}", [source, target], name)

    def reopen(self, group: int) -> None:
        """Revert the dismissal of `group` or, if it is not dismissed, its name and its merges."""
        with self.lock():
            reviewed = self.get_group(group)
            description = f"reopen group {group}"
            if reviewed.state == "dismissed":
                self._save_as_one_group(description, [reviewed], f"group {reviewed.category_ids[0]}")
            else:
                names = {("name", id_): f"group {id_}" for id_ in reviewed.category_ids}
                self._save_change(description, group, names)

    def tick(self, crops: Iterable[int], ticked: bool = True) -> None:
        """Select the crop numbers `crops` for `learn`, or exclude them if `ticked` is false."""
        with self.lock():
            if ids := [self.get_crop(number).id for number in crops]:
                subject = f"crop {ids[0]}" if len(ids) == 1 else f"{len(ids)} crops"
                description = f"{'select' if ticked else 'deselect'} {subject}"
                values = {("is_excluded", id_): not ticked for id_ in ids}
                self._save_change(description, self._snapshot.category_ids[ids[0]], values)

    def redraw(self, crop: int, box: Sequence[float]) -> None:
        """Replace the box of crop number `crop` with the pixel xyxy `box`.

        Raises:
            KindofError: `box` is empty, or extends outside the image.
        """
        with self.lock():
            left, top, right, bottom = validate_box(box, self.get_crop(crop).image)
            bbox = left, top, round(right - left, 2), round(bottom - top, 2)
            self._save_change(
                f"redraw crop {crop}", self._snapshot.category_ids[crop], {("bbox", crop): bbox}
            )

    def _save_as_one_group(self, description: str, groups: Sequence[ReviewedGroup], name: str) -> None:
        ids = sorted({id_ for group in groups for id_ in group.category_ids})
        merged_into = ids[0] if get_group_state(name) == "dismissed" and len(ids) > 1 else None
        values: Decisions = {("name", id_): name for id_ in ids}
        values |= {("merged_into", id_): merged_into for id_ in ids}
        self._save_change(description, groups[0].category_ids[0], values)

    def _get_snapshot(self) -> ReviewSnapshot:
        self._refresh()
        return self._snapshot

    def _read_decisions(self) -> Decisions:
        self._snapshot = ReviewSnapshot(self.path)
        return self._snapshot.decisions

    def _encode_decisions(self, decisions: Decisions) -> bytes:
        return self._snapshot.encode_with_decisions(decisions)
