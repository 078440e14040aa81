"""Turn a search's outcome into InferenceData, and read it back."""
