"""The layers that models share: encoders, attention, WHERE, WHAT and decoders."""
