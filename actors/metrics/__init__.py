"""GPU, CPU and memory readings, and the actor that samples them."""
