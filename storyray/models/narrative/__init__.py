"""Event embeddings, and stories in the making (Chourdakis and Reiss 2017).

Shapes here use these letters: B stories, E events, D the width of an event's vector, and W terms.
"""
