# The narrative agent at its best. These are the defaults of its system.
system: narrative
