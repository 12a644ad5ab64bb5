"""The base class of every section of settings, and the handling of model names in them."""

from pathlib import Path, PurePath

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    """A group of settings. Each is declared once, with its type, bounds and meaning."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_booleans(cls, value: object, info: ValidationInfo) -> object:
        # YAML reads on, off, yes and no as truth values, and pydantic would take those as 1 and 0.
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("Input should be a number or a name, not true or false")
        return value


def model_name(value: str | None) -> str | None:
    """Makes a model's folder absolute, since Ray's workers change directory. A Hub name stays."""
    folder = Path(value or "").expanduser()
    return str(folder.resolve()) if value and folder.is_dir() else value


def without_folders(name: str) -> str:
    """Drops the private folders from a model's path. A Hub name stays whole."""
    path = PurePath(name)
    return path.name if path.is_absolute() or name.startswith(("~", ".")) else name
