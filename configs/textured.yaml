# Patterned and shaded objects, some of two colours, on varied backgrounds.
data: {kind: textured, max_objects: 6}
model: {slots: 7}
