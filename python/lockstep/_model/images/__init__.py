"""Lets samples with images be packed, and share their images.

A model that takes images has a *placeholder* token for each feature of an image. Its *vision tower*
turns the *image inputs*, such as ``pixel_values``, into features, and the model puts those in the
place of the placeholders, in their order. So a packed row needs only the images whose placeholders
it holds, in the order of the row, and the model's own code does the rest.

``finding`` divides a call's image inputs into images. ``table`` numbers the images by their
content, and *marks* a sample by putting an image's number in the place of its first token. Marked
samples are packed and share prefixes like any text, and the table turns the marked row back into
the model's inputs. ``format`` has what one model expects, including any positions with several
axes. ``masks`` asks a model in which layers an image attends both ways, ``examples`` makes up the
samples for a check, and ``hooks`` prepares the loader's batches for the backbone.
"""
