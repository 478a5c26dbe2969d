"""One normal form for each thing that exporters spell in several ways.

Each file reads its spellings `A` as one form `B`, which names the user's own nodes and values. The graph is not edited.
The matchers consume only `B`, so a new spelling is added here and nowhere else.
"""
