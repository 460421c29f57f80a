"""An image's boxes, and the fields that follow them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from shardmill.compat.detection.outlines import Size, chosen_rows, flipped_axis, moved
from shardmill.errors import InputError


class BoxList:
    """Boxes in a picture of `size` (width, height), as inclusive corners (xyxy) or with a size (xywh).

    A field has an entry for each box. One that has the method, as masks and keypoints do, follows a
    resize, a transpose or a crop.
    """

    def __init__(self, bbox: Any, image_size: Size, mode: str = "xyxy") -> None:
        self.bbox = torch.as_tensor(bbox, dtype=torch.float32)
        if self.bbox.shape == (0,):
            self.bbox = self.bbox.reshape(0, 4)
        if self.bbox.ndim != 2 or self.bbox.shape[1] != 4:
            raise InputError(f"Boxes have the shape {tuple(self.bbox.shape)}; give four numbers a row.")
        if mode not in ("xyxy", "xywh"):
            raise InputError(f"There is no box mode {mode!r}; use 'xyxy' or 'xywh'.")
        self.size = image_size
        self.mode = mode
        self.extra_fields: dict[str, Any] = {}

    def add_field(self, field: str, field_data: Any) -> None:
        self.extra_fields[field] = field_data

    def get_field(self, field: str) -> Any:
        return self.extra_fields[field]

    def has_field(self, field: str) -> bool:
        return field in self.extra_fields

    def fields(self) -> list[str]:
        return list(self.extra_fields)

    def copy_with_fields(self, fields: str | Sequence[str], skip_missing: bool = False) -> Self:
        names = [fields] if isinstance(fields, str) else fields
        copied = type(self)(self.bbox, self.size, self.mode)
        copied.extra_fields = {
            name: self.get_field(name) for name in names if self.has_field(name) or not skip_missing
        }
        return copied

    def convert(self, mode: str) -> Self:
        if mode == self.mode:
            return self
        near, rest = self.bbox[:, :2], self.bbox[:, 2:]
        rest = near + (rest - 1).clamp(min=0) if mode == "xyxy" else rest - near + 1
        return self._with(torch.cat([near, rest], dim=1), self.size, mode, lambda field: field)

    def resize(self, size: Size) -> Self:
        across, down = size[0] / self.size[0], size[1] / self.size[1]
        boxes = self if across == down else self.convert("xyxy")
        scaled = boxes.bbox * boxes.bbox.new_tensor([across, down, across, down])
        return self._with(scaled, size, boxes.mode, _following("resize", size)).convert(self.mode)

    def transpose(self, method: int) -> Self:
        axis = flipped_axis(method)
        corners = self.convert("xyxy").bbox.clone()
        # As in the original, only a flip from left to right counts the last pixel.
        corners[:, axis::2] = self.size[axis] - corners[:, axis::2].flip(1) - (1 - axis)
        return self._with(corners, self.size, "xyxy", _following("transpose", method)).convert(self.mode)

    def crop(self, box: Sequence[Any]) -> Self:
        left, top, right, bottom = box
        size = right - left, bottom - top
        corners = self.convert("xyxy").bbox - self.bbox.new_tensor([float(left), float(top)] * 2)
        corners = corners.clamp(min=0).minimum(corners.new_tensor([float(side) for side in size] * 2))
        return self._with(corners, size, "xyxy", _following("crop", box)).convert(self.mode)

    def clip_to_image(self, remove_empty: bool = True) -> Self:
        """Clip these boxes in place, and return those that are left with an area."""
        corners = self.convert("xyxy").bbox
        corners = corners.clamp(min=0).minimum(
            corners.new_tensor([float(side) - 1 for side in self.size] * 2)
        )
        self.bbox = BoxList(corners, self.size).convert(self.mode).bbox
        has_area = (corners[:, 2:] > corners[:, :2]).all(dim=1)
        return self[has_area] if remove_empty and not has_area.all() else self

    def area(self) -> torch.Tensor:
        return self.convert("xywh").bbox[:, 2:].prod(dim=1)

    def to(self, device: Any, **options: Any) -> Self:
        def move(field: Any) -> Any:
            if isinstance(field, torch.Tensor):
                return moved(field, device, **options)
            return field.to(device, **options) if hasattr(field, "to") else field

        return self._with(move(self.bbox), self.size, self.mode, move)

    def pin_memory(self) -> Self:
        def pin(field: Any) -> Any:
            return field.pin_memory() if hasattr(field, "pin_memory") else field

        return self._with(pin(self.bbox), self.size, self.mode, pin)

    def __len__(self) -> int:
        return len(self.bbox)

    def __getitem__(self, item: Any) -> Self:
        rows = chosen_rows(len(self), item)

        def choose(field: Any) -> Any:
            if isinstance(field, list | tuple):
                return [field[row] for row in rows.tolist()]
            # NumPy would take a tensor of one row for a number.
            return field[rows.numpy() if isinstance(field, np.ndarray) else rows]

        return self._with(self.bbox[rows], self.size, self.mode, choose)

    def __repr__(self) -> str:
        return f"BoxList({len(self)} boxes, size={self.size}, mode={self.mode!r}, fields={self.fields()})"

    def _with(self, bbox: torch.Tensor, size: Size, mode: str, change: Callable[[Any], Any]) -> Self:
        changed = type(self)(bbox, size, mode)
        changed.extra_fields = {name: change(field) for name, field in self.extra_fields.items()}
        return changed


def _following(method: str, argument: Any) -> Callable[[Any], Any]:
    def follow(field: Any) -> Any:
        # Tensors and arrays have methods of these names that mean something else.
        is_shape = hasattr(field, method) and not hasattr(field, "dtype")
        return getattr(field, method)(argument) if is_shape else field

    return follow
