"""The parts of ``merge``, which distils a composite into one network."""
