"""The step itself: gradients, the engine that applies them, and the two seams for plug-ins."""
