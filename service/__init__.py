"""The compile pipeline, executables and their explanations."""
