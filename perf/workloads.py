"""Workloads: what they are, and reading them from the package, a file or Python."""

import json
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tritensor._arrays.dtypes import as_element
from tritensor._files import TooLarge, read_at_most
from tritensor._layout import formats
from tritensor._layout.layout import MAX_RANK, check_shape
from tritensor._plan.elements import ELEMENTS, check_cast, promote
from tritensor.perf.cases import Case, case_of, layout_after

FORMAT_VERSION = 1
MOST_FILE_BYTES = 8 * 2**20
_LONGEST_MESSAGE = 600
GROUPS = ("basic", "real", "small", "equal", "fused", "compare")

Source = str | os.PathLike[str] | Mapping[str, Any]


def _dtype_name(dtype: Any) -> str:
    try:
        return as_element(dtype).name
    except TypeError as error:
        raise ValueError(str(error)) from None


def _plain_int(size: Any) -> Any:
    return int(size) if isinstance(size, np.integer) else size


Dtype = Annotated[str, BeforeValidator(_dtype_name)]


class Workload(BaseModel):
    """A contiguous array, views applied to it in order, and what is done with the last view."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(min_length=1)
    group: str = "custom"
    op: Literal["copy", "flip_", "equal", "unequal", "compare", "fingerprint"] = "copy"
    shape: list[Annotated[StrictInt, Field(gt=0), BeforeValidator(_plain_int)]] = Field(max_length=MAX_RANK)
    dtype: Dtype
    views: list[list[Any]] = Field(default=[], max_length=1000, validate_default=True)
    out_dtype: Dtype
    out_format: Annotated[str, BeforeValidator(formats.as_format)] = "contiguous"
    channel_dim: StrictInt | None = None  # a scale and a bias vary along this dim of the result
    samples: StrictBool = False  # only half of the samples are flipped
    pattern_from: str = ""

    @model_validator(mode="before")
    @classmethod
    def _default_out_dtype(cls, row: Any) -> Any:
        return {"out_dtype": row["dtype"], **row} if isinstance(row, Mapping) and "dtype" in row else row

    @field_validator("shape")
    @classmethod
    def _shape_fits(cls, shape: list[int]) -> list[int]:
        check_shape(tuple(shape))
        return shape

    @field_validator("views")
    @classmethod
    def _views_apply(cls, views: list[list[Any]], info: ValidationInfo) -> list[list[Any]]:
        if "shape" in info.data:
            layout_after(info.data["shape"], views)
        return views

    @field_validator("out_dtype")
    @classmethod
    def _dtypes_meet(cls, name: str, info: ValidationInfo) -> str:
        op, dtype = info.data.get("op"), info.data.get("dtype")
        if op in ("flip_", "fingerprint") and dtype not in (name, None):
            raise ValueError(f"op {op!r} casts nothing; leave this field out")
        if op in ("copy", "equal", "unequal") and dtype:
            try:
                (check_cast if op == "copy" else promote)(ELEMENTS[dtype], ELEMENTS[name])
            except TypeError as error:
                raise ValueError(str(error)) from None
        return name

    @field_validator("out_format")
    @classmethod
    def _format_fits(cls, name: str, info: ValidationInfo) -> str:
        if name != formats.PRESERVE and {"shape", "views"} <= info.data.keys():
            formats.check_format(layout_after(info.data["shape"], info.data["views"]).shape, name)
        return name

    @field_validator("channel_dim", "samples")
    @classmethod
    def _fusion_fits(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or value is False or not {"op", "shape", "views", "out_dtype"} <= info.data.keys():
            return value
        if info.data["op"] != "copy":
            raise ValueError(f"it applies to op 'copy', not {info.data['op']!r}")
        shape, strides, _ = layout_after(info.data["shape"], info.data["views"])
        if value is True and (not shape or strides[0] < 0):
            raise ValueError("it chooses along dim 0, which must exist and not be flipped")
        if value is not True and not -len(shape) <= value < len(shape):
            raise ValueError(f"the result has shape {shape}, and no dim {value}")
        if value is not True and "complex" in info.data["out_dtype"]:
            raise ValueError(f"scale and bias do not apply to {info.data['out_dtype']}")
        return value

    def case(self) -> Case:
        case = case_of(self.op, layout_after(self.shape, self.views), self.dtype, self.out_dtype, self.out_format)
        return replace(case, channel_dim=self.channel_dim, samples=self.samples)

    def with_dtype(self, dtype: Any) -> Self:
        """The same layout, with both sides of this dtype."""
        name = as_element(dtype).name
        return self.model_copy(update={"dtype": name, "out_dtype": name})


def select(sources: Source | Iterable[Source] | None = None, *, group: str = "", name: str = "") -> list[Workload]:
    """Each source is a built-in group or name, a workload file, or a row. None means every built-in workload."""
    if sources is None:
        found = _built_in()
    else:
        listed = [sources] if isinstance(sources, str | os.PathLike | Mapping) else sources
        try:
            found = [workload for place, source in enumerate(listed, 1) for workload in _from_source(source, place)]
        except ValueError as error:
            raise ValueError(_shortened(str(error))) from None
    pattern = name if set(name) & set("*?[") else f"*{name}*"
    chosen = [
        each for each in found if group in ("", each.group) and (each.name == name or fnmatchcase(each.name, pattern))
    ]
    if not chosen:
        groups = ", ".join(dict.fromkeys(each.group for each in found))
        wanted = " and ".join(filter(None, [group and f"group {group!r}", name and f"name {name!r}"]))
        raise ValueError(f"no workload has {wanted}; the groups are {groups}" if found else "no workloads were given")
    return chosen


def read_file(path: Path) -> list[Workload]:
    """A JSON list of rows, or the same under {"version": 1, "workloads": [...]}."""
    try:
        content = json.loads(read_at_most(path, MOST_FILE_BYTES), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except TooLarge as error:
        raise ValueError(f"{error} for a workload file") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if isinstance(content, dict) and "workloads" in content:
        if content.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(
                f"{path} has version {content['version']!r}, and we read {FORMAT_VERSION}; upgrade tritensor"
            )
        content = content["workloads"]
    if not isinstance(content, list):
        raise ValueError(f"{path} must hold a list of workloads; put [ and ] round them")
    return [_parse(row, f"{path}, row {place}") for place, row in enumerate(content, 1)]


def _shortened(message: str) -> str:
    """A message quotes the bad value, which can be as long as the file. Its two ends say where and why."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"field {key!r} is given twice in the row named {dict(pairs).get('name')!r}")
        fields[key] = value
    return fields


def _built_in() -> list[Workload]:
    return read_file(Path(str(files(__package__) / "workloads.json")))


def _from_source(source: Any, place: int) -> list[Workload]:
    if not isinstance(source, str | os.PathLike):
        return [_parse(source, f"row {place}")]
    known = [workload for workload in _built_in() if source in (workload.group, workload.name)]
    if isinstance(source, str) and not known and not os.path.exists(source):
        raise ValueError(f"{source!r} is not a file, a built-in workload, or one of the groups {', '.join(GROUPS)}")
    return known or read_file(Path(source))


def _parse(row: Any, where: str) -> Workload:
    if not isinstance(row, Mapping):
        raise ValueError(f"{where}: expected a workload's fields, not {reprlib.repr(row)}")
    where += f" ({row['name']!r})" if "name" in row else ""
    # A misspelt field is also a missing one, and the misspelling says more.
    for field in row:
        if field not in Workload.model_fields:
            raise ValueError(f"{where}, field {field!r}: no such field; use {', '.join(Workload.model_fields)}")
    try:
        return Workload.model_validate(row)
    except ValidationError as error:
        first = error.errors()[0]
        problem = {
            "missing": "it is missing",
            "value_error": first["msg"].removeprefix("Value error, "),
        }.get(first["type"], f"{first['msg'].lower()}, not {reprlib.repr(first['input'])}")
        raise ValueError(f"{where}, field {first['loc'][0]!r}: {problem}") from None
