"""The one kind of error that is the user's to mend."""


class StoryrayError(Exception):
    """Its message says what is wrong and what to change, so it is shown with no traceback."""


def diverged(what: str) -> StoryrayError:
    return StoryrayError(
        f"Training diverged: {what} is not finite. Nothing of that was saved. Try a lower learning "
        "rate or reward weight, with another --out."
    )
