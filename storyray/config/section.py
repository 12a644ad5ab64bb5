"""How settings are declared, and those that both systems have."""

from pathlib import Path, PurePath

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    """Each setting is declared once, with its type, bounds and meaning."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _truth_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        # YAML reads on, off, yes and no as truth values, and pydantic would take those as 1 and 0.
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("Input should be a number or a name, not true or false")
        return value


def model_name(value: str | None) -> str | None:
    """A name on the Hub as it is, and a folder absolute, since Ray's workers change directory."""
    folder = Path(value or "").expanduser()
    return str(folder.resolve()) if value and folder.is_dir() else value


def without_folders(name: str) -> str:
    """A model's name as others may be told of it. A name on the Hub stays whole."""
    path = PurePath(name)
    return path.name if path.is_absolute() or name.startswith(("~", ".")) else name
