"""Whether the narrative agent learned anything: the evaluation that its paper never ran."""
