system: narrative
