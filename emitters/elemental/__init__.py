"""The elemental emitter's templates."""
