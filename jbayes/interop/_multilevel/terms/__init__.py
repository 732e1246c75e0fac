"""Each kind of term writes its variables into a model, and turns their draws into an effect."""
