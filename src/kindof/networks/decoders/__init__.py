"""Box decoders, which map backbone features to queries, and the box refiner."""
