"""The ending generator's trainers on Ray Train."""
