"""How settings are declared and loaded, and those that both systems share."""
