"""Both papers' evaluations by people, as sheets to hand out and read back."""
