"""Search along coordinates without a gradient, where the likelihood jumps or ripples."""
