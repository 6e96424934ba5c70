"""The maths of the numerical contract, written from its pages alone."""
